"""Measurements of speed, memory and accuracy. `python -m benchmarks` runs them all.

The studies:

speed         time and memory, beside torchdiffeq, torchode, diffrax and CVODES
scaling       growth with the steps, the batch, the outputs and the resets
large         large models, beside a loop with `torch.utils.checkpoint`
overhead      what the safeguards cost
clients       the drop-in names beside torchdiffeq, on short solves
stiff         the stiff methods
accuracy      gradients at the defaults, and at rest
sweeps        gradient error by span, tolerance and method
gpu_check     the device tests and the eager speed in a time limit; it has a command of its own

What they share:

workloads, inputs, models, hidden  the problems
contenders, cvodes, diffrax_race   the solvers; `jax_solver` runs in diffrax's process
loops                              the loops that a user would write in place of a solver
gradients, memory, contest         the measuring
report, plotting, targets          the results
"""

EXPLICIT_WORKLOADS = ("tiny", "series", "flow", "conv", "pde")
"""The workloads that dopri5 solves with no further options, so that every peer can run them."""

SMALL_WORKLOADS = (
    *("dosing", "driven", "predators", "tiny"),
    *("hires", "kinetics", "irregular", "ensemble"),
)
"""Those that the native back end solves."""

LARGE_WORKLOADS = ("series", "flow", "conv", "pde", "diffusion")
"""Those that are left to Inductor."""

TRANSFORMER_WORKLOADS = ("finetune", "sampler")
"""Those of the study `large`, whose memory goes to the field and not to the state."""
