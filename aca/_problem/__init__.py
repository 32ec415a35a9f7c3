"""From a call to a checked `Problem`.

options      the options, and the checks that need no state
state        nested states, flattened once
field        the user's function on flat states
times        reading the times that a user gives, and keeping their gradients apart
timeline     the times of one solve: its ends, stops, jumps and output times
span         building the timeline from the options
tolerances   building the tolerance from the options
distributed  one error norm for several processes
gradient_control  the settings of the gradient's own error control
problem      all of these together
"""
