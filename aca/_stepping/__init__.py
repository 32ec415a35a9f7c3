"""The forward loops, which are the same for every gradient mode.

scalar/         the loop whose times are floats
batched/        the loop whose times are tensors, with an entry per sample

Both use the rules of `solvers.control`, and these:

interpolant     one step's interpolant, read at fractions of the step
dense           the interpolants of many steps, and `Solution.evaluate`
readings        where those were read, for the backward pass
event_function  the `event` option, with its result checked
crossings       where in a step an event first crosses zero
event_time      narrowing that down to a time, and differentiating it
leaps           looking beside the jumps of an event function
failures        why a solve cannot go on
progress        a progress bar over time
"""
