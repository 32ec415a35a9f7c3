"""The torch operations whose results jump. `_switches` holds them fixed during a step.

operations  each kind of them
search      where a time lies among a signal's times
catalogue   from a call of a torch function to its kind
"""
