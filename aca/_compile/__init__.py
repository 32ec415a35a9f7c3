"""Solves that do not call the field at each step: compiled ones, and exported ones.

route        the compiled route, and the choice between its two back ends; start reading here
admission    whether a field can be compiled
signature    what one evaluation did, operation by operation: the key of both back ends' caches
counters     a field's counts of its own calls
cache        Inductor's graphs, and the reasons why others could not be compiled
batches      a batch of cotangents, pulled back row by row
transformed  a compiled solve under `torch.func`

native       the back end for small fields: C++, with one call for each pass
inductor     the back end for the others: one call of a compiled graph for each step
export       the batched loop as part of a graph that `torch.export` makes
"""
