"""Steps and pullbacks as graphs: compiled by Inductor, or exported.

admission       whether a field can be compiled
counters        the counts that a field keeps of its own calls
signature       what one evaluation did, operation by operation: the key of the cache
cache           the compiled graphs, and the reasons why others could not be compiled
program         making one solve's graphs
tensors         what they are called with
rewrites        faster forms of a few operations
graphs          what the functions to trace share

scalar_graphs   the scalar loop's step and its pullback, as functions to trace
scalar          its forward pass by those graphs
scalar_tape     its backward pass by them
chebyshev       both passes for "rkc"
batched_graphs  the functions of the batched loop, which also serves "rodas5p"
batched         both passes by those graphs

export          the batched loop as part of an exported graph
graph_loop      the `while` that it takes
transcript      an evaluation under export, written down so that it can be repeated with values
"""
