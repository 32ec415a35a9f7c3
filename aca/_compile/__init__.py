"""Steps and pullbacks as compiled graphs, traced from the same stepper code that runs eagerly.

signature  what one evaluation did, operation by operation: the key of the cache
graphs     the functions that are traced
rewrites   faster forms of a few operations
cache      the compiled graphs, and the reasons why others could not be
program    one solve's graphs, bound to its tensors
stepper    the forward loop's stepper on top of those
"""
