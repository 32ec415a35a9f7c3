"""The forward pass, which is the same for every gradient mode.

loop            attempts steps until the end is reached
integrate       runs the loop, and collects what was asked for
outputs         reads output times and interpolation interpolants from a step
dense           the solution between steps, from those interpolants
interpolant           one step's interpolant, at fractions of the step
event_function  the `event` option, with its result checked
crossings       finds where in a step an event first crosses zero
events          narrows that down to a time, and differentiates it
progress        a progress bar over time

This loop's times are floats. `_turns` has the other loop, whose times are tensors.
"""
