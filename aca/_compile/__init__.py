"""Steps and pullbacks as compiled graphs.

admission  whether a field can be compiled
counters   the counts that a field keeps of its own calls
program    making one solve's graphs
tensors    what they are called with
signature  what one evaluation did, operation by operation: the key of the cache
cache      the compiled graphs, and the reasons why others could not be compiled
rewrites   faster forms of a few operations
graphs     an explicit step and its pullback, as functions to trace
compiled   the forward pass by those graphs
tape       the backward pass by them
chebyshev  both passes for "rkc"

`_turns.compiled` does the same for the batched loop, which also serves "rodas5p".
"""
