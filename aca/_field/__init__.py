"""Calling the user's function again, later, exactly as it was called the first time.

recorder       the field of the forward pass
graph_recorder the same, for a forward pass that keeps its graph
watcher        learning from the first evaluation
kept_graphs    the evaluations whose graphs `memory_budget` has room for
recording      what a recorder has learned about the field
replayer       the field of the backward pass
targets        what stands for the field's tensors there
check          whether a replayed step ended where it did before
captured       the walk that finds the values that a field can reach
places         the mutable containers that hold those values
bindings       what each attribute or variable held, and putting that back
buffers        the same for tensors that are written in place
generators     the same for random number generators
arrays         NumPy arrays and large tensors that change between the passes
effects        those four together: a field's side effects
probe          evaluating with grad, to learn the next three
used_tensors   which tensors need gradients
kept_values    which differentiable values outlive an evaluation
caches         which stored values later calls read
operations     watching the torch operations of one evaluation
stored_values  making it an error to differentiate a kept value
late_values    the values that the field keeps only after its first calls
trial          evaluating for a diagnosis, with the side effects undone
sharing        keeping threads that share a field apart
precision      autocast, and how closely a replay can be expected to match
"""
