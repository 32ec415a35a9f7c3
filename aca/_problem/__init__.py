"""From a call to a checked `Problem`.

problem         what a solve is given: the field, the start, the method, the times and the tolerance
build           making a problem from a call, for the scalar loop or the batched one
time_reader     reading the user's times into arrays, and gathering their gradients
span            the rules for the time options: the ends, the stops and the outputs
timelines       the checked times, as floats or as tensors with an entry per sample
slivers         the steps of next to no length that give learned times their gradients
time_checks     refusing times that the field would round, or hide from autograd
tolerances      building the tolerance from the options
defaults        the settings that depend on the start, and on the field's first call
small_elements  the default atol of an element that is far smaller than the others
generic_point   one more evaluation near the start, for those settings
distributed     one error norm for several processes
tracing         which solves can be exported or traced
"""
