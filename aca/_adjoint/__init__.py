"""The Adaptive Checkpoint Adjoint (Zhuang et al., ICML 2020).

record        the forward pass: run the loop without a graph
writer        writing the tape
footprint     the memory of one evaluation
budget        which store and pullback fit a memory budget
tape          what the backward pass needs, and taking a step again from it
seeds         where the cotangents of the outputs enter each step
stores        where a step's input comes from in the backward pass
pullbacks     how one step is differentiated
compiled      the same as a compiled graph, and switching a solve over to those
function      the autograd Function that joins the result to the graph, and its sweep
higher_order  the backward pass under `create_graph`
"""
