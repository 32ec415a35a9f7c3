"""The native back end: a small field as C++, so that each pass is one call.

It is still the checkpoint adjoint, with the same step control and error control. Only the field is
generated. The loops are ordinary C++, in `engine/`, and take every constant from Python.

solve         one solve: what stands in its way, its forward pass and its `Solution`
function      the autograd Function, and the eager solve that serves what the engine cannot
plan          a field that has been translated and built, and the cache of those
recheck       whether a prepared field is still the same
modes         recording it as plain autograd runs it, whatever modes the caller has entered
settings      a problem's options as the engine reads them
lowering      from the operations of one evaluation to instructions on the values of one sample
lowered       the result of that
check         comparing a new build with torch
pullback      torch's gradient for that, without a backward pass
rules         what each of torch's operations is, in the engine's terms
ties          how the installed torch shares a gradient at a bound
elements      following each element of a tensor through the operations
source        those instructions and the method as C++
library       compiling that, and the cache on disk
inputs        a solve's state and constants as the engine reads them
times         the times of a solve as the engine reads them
call          the engine's interface, and its threads
"""
