"""The forward loops, which are the same for every gradient mode.

scalar          the default loop, whose times are floats. Start here
scalar_events   the event that ends a solve of that loop
batched/        the loop whose times are tensors, with an entry per sample

Both loops take their steps with `solvers`, and share these:

dense           the solution between step times, and `Solution.evaluate`
readout         the option `readout`, and stacking its results
events          calling the event function, and finding where in a step it crosses zero
leaps           looking beside the jumps of an event function
sampling        looking inside a long step, for an input that its stages have missed
bisection       looking along a step, for a jump
failures        why a solve cannot go on
progress        a progress bar over time
stiff/          what the stiff methods need to know of a problem
"""
