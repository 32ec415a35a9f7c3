"""The Adaptive Checkpoint Adjoint (Zhuang et al., ICML 2020).

The whole method, with the module that owns each line. Start reading at `sweep`.

    with torch.no_grad():
        for step in loop.steps():                            # _stepping
            tape.add(step.t0, step.t1, step.z0)              # writer, stores

    for t0, t1, z0 in reversed(tape):                        # sweep, tape
        z0 = z0.detach().requires_grad_()
        z1 = stepper.step(field, t0, t1, z0)                 # rebuild one step's graph,
        cotangent += cotangent_of_outputs(t0, t1)            # cotangents
        cotangent, parts = grad(z1, [z0, *weights], cotangent)  # pull back, and let it go
        totals += parts                                      # _replay

sweep         the backward pass: rebuild a step, pull back, let go
tape          taking the recorded steps again
scalar_tape   that, for the scalar loop
batched_tape  that, for the batched loop
log           their times and other facts
writer        recording them
cotangents    where the cotangents of the scalar loop's outputs enter each step
stores        keeping the inputs of all steps, or of some
schedules     which inputs to keep when only some fit
reversible    working the inputs out by inverting the steps
stagewise     a pullback that holds one evaluation's graph at a time
playback      a pullback through the graphs that the forward pass has kept
higher_order  the backward pass under `create_graph`
footprint     the memory of one evaluation
budget        which store and pullback fit a memory budget
need          whether a solve needs any of this
function      the autograd Function that joins the result to the caller's graph
"""
