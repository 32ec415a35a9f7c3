"""From a call to a checked `Problem`.

options           the options
keywords          merging them from keywords and mappings
values            which values each of them allows
combinations      the options that cannot go together
state             nested states, flattened once
field             the user's function on flat states
inference         differentiating that, if its tensors were made in inference mode
times             small facts about the times that a user gives
time_reader       reading those times, and keeping their gradients apart
readers           that, into NumPy arrays or into tensors
span              the rules for the time options
ends              those for the start and the end
stops             merging the times that steps must land on
scalar_timeline   the checked times as floats
batched_timeline  the same as tensors, with an entry per sample
time_checks       the times that are safe only if the field does not read `t`
time_watch        whether the field hides `t` from autograd
tolerances        building the tolerance from the options
first_call        what the field's first call shows
defaults          the settings that depend on that, and on the start
gradient_control  the settings of the gradient's own error control
distributed       one error norm for several processes
problem           all of these together
tracing           what can be exported or traced
build             making one from a call
"""
