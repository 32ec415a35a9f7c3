"""Measurements of speed, memory and accuracy. Each command is `python -m benchmarks.NAME`."""
