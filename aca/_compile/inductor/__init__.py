"""Steps and pullbacks as graphs that Inductor compiles.

scalar     both passes of the scalar loop, for Runge-Kutta methods
chebyshev  both passes of the scalar loop, for "rkc"
batched    both passes of the batched loop, which also serves "rodas5p"
program    tracing and compiling one solve's graphs, and what the traced functions share
tensors    the tensors that the graphs are called with, and the totals that they add to
rewrites   faster forms of a few operations
"""
