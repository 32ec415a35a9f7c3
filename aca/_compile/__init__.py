"""Steps and pullbacks as compiled graphs, traced from the same stepper code that runs eagerly.

compiled   whether a solve can be compiled, and its forward steps
tape       its backward steps
program    one solve's graphs, bound to its tensors
graphs     the functions that are traced
signature  what one evaluation did, operation by operation: the key of the cache
cache      the compiled graphs, and the reasons why others could not be compiled
rewrites   faster forms of a few operations
"""
