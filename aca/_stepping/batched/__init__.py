"""The loop whose times are tensors: for `per_sample`, resets, `vmap` and export.

In one batched step, every running sample attempts one step of its own length. The times have shape
(B,) with `per_sample`. Otherwise they are 0-d, and the whole state is one sample.

    while any sample is running:
        proposal = propose(clock)                       # clock
        step = UnitStep(t, proposal.end, z)             # step
        verdict = assess(step)                          # clock
        decisions, clock = advance(verdict, hits)       # clock, events
        z, t, outputs = finisher(decisions, step)       # finish

The host reads the `Decisions` once per attempt, and the tape stores them. Given them, `UnitStep`
and the `Finisher` are plain differentiable code, and the backward pass replays just those two. The
time is the last member of a checkpoint. Start reading at `loop`.

loop       attempts steps until no sample is running
step       one step for every sample, by the usual steppers
clock      where each step ends, and whether it is accepted
attempt    those two together, and what the host is told of them
decisions  what was decided for each sample, on the device and on the host
events     finding each sample's event within its step
outputs    reading the outputs that fall in the steps
finish     those, moving back to an event, and the resets
ties       whether a reset at which several components fire has a derivative
failures   which samples failed, and why
results    collecting what the steps give
solution   from those results to a `Solution`
coupling   the check that the samples are independent
"""
