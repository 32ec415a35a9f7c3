"""Calling the user's function again, later, exactly as it was called the first time.

places      the mutable containers that hold a field's values
reach       the walk that finds them
bindings    what each slot held, and putting that back
buffers     the same for tensors that are written in place
generators  the same for random number generators
effects       those three together: snapshot and restore
graph       reading an evaluation's autograd graph
probe       which tensors need gradients
leftovers   what the field stores for other code, which has no gradient
precision   autocast, and how closely a replay can be expected to match
recorder    the field of the forward pass
replayer    the field of the backward pass
check       whether the replay matched
"""
