"""From a call to a checked `ScalarProblem`.

options           the options
values            which values each of them allows
combinations      the options that cannot go together
state             nested states, flattened once
field             the user's function on flat states
times             reading the times that a user gives, and keeping their gradients apart
timeline          the times of one solve: its ends, stops, jumps and output times
span              building the timeline from the options
sample_times, schedule, sample_span
                  the same three for times that are tensors, with one entry per sample
tolerances        building the tolerance from the options
first_call        what the field's first call shows
defaults          the settings that depend on that, and on the start
gradient_control  the settings of the gradient's own error control
distributed       one error norm for several processes
stiff             fitting a stiff method to the problem
jacobian, mass    what `rodas5p` needs of the problem
spectrum          what `rkc` needs of it
problem           all of these together
tracing           what can be exported or traced
build             making one from a call
"""
