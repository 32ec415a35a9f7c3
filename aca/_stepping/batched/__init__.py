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

loop      attempts steps until no sample is running
step      one step for every sample, by the usual steppers, and the decisions about it
clock     where each step ends, and whether it is accepted
attempt   the step and the clock together, and their report to the host
events    finding each sample's event within its step
finish    reading the outputs, moving back to an event, and the resets
readouts  the outputs of a step, as inputs of the option `readout`
failures  which samples failed, and why
results   collecting the outputs, the event times and the interpolants of the steps
solution  from those results to a `Solution`, and whether tied events have a derivative
coupling  the check that the samples are independent
"""
