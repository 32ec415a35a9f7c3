"""The native back end: a small field as C++, so that each pass is one call.

It is still the checkpoint adjoint, with the same step control and error control. Only the field is
generated. The loops are ordinary C++, in `engine/`, and take every constant from Python.

solve     one solve: what stands in its way, its forward pass and its `Solution`
function  its backward pass, and the eager solve that serves where the engine cannot
tables    between the engine's table of outputs, and a solution's `z` and `z1`
recheck   whether a field that has been solved before is still the same
settings  a problem's times and options as the engine reads them
call      the engine's interface, and its threads

From a field to a build, in order:

plan      a field that has been translated, built and compared with torch, and the cache of those
lowering  from the operations of one evaluation to instructions on the values of one sample
resets    the same for `on_jump`, whose constants differ from index to index
signals   the samples of signals, as parameters that change at each stop
rules     what each of torch's operations is, in the engine's terms
elements  following each element of a tensor through the operations
source    the instructions and the method as C++
library   compiling that, and the cache on disk
pullback  torch's own gradients, which the rules and the comparison need
"""
