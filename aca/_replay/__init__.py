"""Calling the user's function again, later, exactly as it was called the first time.

recorder       the field of the forward pass
graph_recorder the same, for a forward pass that keeps its graph
replayer       the field of the backward pass
targets        what stands for the field's tensors there
check          whether a replayed step ended where it did before
captured       the walk that finds the values that a field can reach
places         the mutable containers that hold those values
bindings       what each attribute or variable held, and putting that back
buffers        the same for tensors that are written in place
generators     the same for random number generators
effects        those three together: a field's side effects
probe          which tensors need gradients
operations     watching the torch operations of one evaluation
stored_values  values that the field stores for other code, which have no gradient
late_values    those that it stores only after its first calls
aside          evaluating for a diagnosis, with the side effects undone
sharing        keeping threads that share a field apart
precision      autocast, and how closely a replay can be expected to match
"""
