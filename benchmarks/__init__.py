"""Measurements of speed, memory and accuracy. Each command is `python -m benchmarks.NAME`."""

EXPLICIT_WORKLOADS = ("tiny", "series", "flow", "conv", "pde")
"""The workloads that dopri5 solves with no further options, so that every peer can run them."""

PER_SAMPLE_WORKLOADS = ("irregular", "kinetics")

ALL_WORKLOADS = (*EXPLICIT_WORKLOADS, *PER_SAMPLE_WORKLOADS, "diffusion")


SMALL_WORKLOADS = ("predators", "tiny", "hires", "kinetics", "irregular", "ensemble")
"""Those that the native back end solves."""
