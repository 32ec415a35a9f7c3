"""The second forward loop, whose clock is a tensor: for `per_sample`, resets and `vmap`.

In one step every running sample attempts one step of its own length. The clock has shape (B,) with
`per_sample`. Otherwise it is 0-d, and the whole state is one sample. Start reading at `loop`.

    while any sample is running:
        proposal = propose(clock)                    # clock
        step = UnitStep(t, proposal.end, z)          # step
        verdict = assess(step)                       # clock
        move, clock = advance(verdict, hit)          # clock, events
        z, t, outputs = finish_turn(move, step)      # finish

A `Decisions` holds all that was decided. Given it, `UnitStep` and `finish_step` are plain
differentiable code, and the backward pass replays just those two. The time is the last member of a
checkpoint.

step        one step for every sample, by the usual steppers
clock       where each step ends, and whether it is accepted
attempt     those two together, and what the host is told of them
move        what a step decided, on the device and on the host
events      finding each sample's event within its step
outputs     reading the outputs that fall in the steps
finish      those, moving back to an event, and the resets
loop        steps until no sample is running
failures    why a sample failed
results     collecting what the steps give
dense       the solution between steps
writer      recording steps
tape        taking them again
substeps    taking parts of a step, for `_refine`
coupling    the check that the samples are independent
graphs      the parts of a step that `compile=True` traces
compiled    the two passes by those graphs
plan        choosing between plain autograd and the adjoint
export      the loop as part of an exported graph
graph_loop  the `while` that it takes
solution    from the results to a `Solution`
"""
