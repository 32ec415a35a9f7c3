"""The Adaptive Checkpoint Adjoint (Zhuang et al., ICML 2020).

The forward pass builds no graph, and stores the input of each step. The backward pass recomputes
one step at a time, differentiates it, and frees its graph. This is the method, simplified:

    with torch.no_grad():                                   # route.py
        for n, step in enumerate(loop.steps()):             # drivers.py, with _stepping/
            times.append(step.t1)                           # writer.py
            store.add(n, step.z0)                           # stores.py: the input is stored
    for n, z0 in store.rewind():                            # sweep.py, called by backward.py
        z0 = z0.detach().requires_grad_()                   # sweep.py: `whole_step`
        z1 = stepper.step(times[n], times[n + 1], z0)       # tape.py: the step is recomputed
        of_z, of_params = grad(z1, [z0, params], of_z)      # sweep.py: its graph is freed
        of_z += of_outputs[n]                               # scalar_tape.py
        totals += of_params                                 # _field/replayer.py

`of_x` is the cotangent of x: the gradient of the loss with respect to x. To *pull back* is to turn
the cotangents of a computation's results into those of its inputs. Checkpoints are *stored*, and
graphs are *kept*.

The default route, in the order in which to read it:

    route           the forward pass, and attaching the backward pass to its results
    drivers         running the scalar or the batched loop
    writer          giving each step's time to the log, and its input to the store
    stores          storing the inputs of all steps, or of some; how to add a store
    backward        the autograd Function of a whole solve
    sweep           the loop of the backward pass: recompute a step, pull back, free the graph
    tape            the log, the checkpoints, and taking a recorded step again
    scalar_tape     the tape of the scalar loop, and the cotangents of its outputs
    batched_tape    the tape of the batched loop
    cotangents      arithmetic on lists of cotangents
    refine/         checking each step's pullback, and splitting the steps that fail

Trading memory for time:

    plan            the store and the pullback that the options name
    budget          the store and the pullback that fit `memory_budget`
    schedules       which inputs to store when only some fit
    reversible      a store that inverts the steps
    offload         handing the checkpoints to saved-tensor hooks
    footprint       measuring the memory of one evaluation
    kept            keeping graphs or slopes from the forward pass, so as not to recompute them
    stagewise       the pullback that holds one evaluation's graph at a time
    kept_graphs     the pullback through kept graphs

Other routes, and parts that few solves need:

    plain_autograd  the route without a tape
    checked_graph   the route of `odeint`: backpropagation, with its gradient checked
    sweep_wrappers  dense output, failed samples and the progress bar in a backward pass
    readouts        calling the option `readout` again, one output at a time
    scalar_readouts the same for the scalar loop's steps
    out_of_memory   the advice that torch's error gains
    late_values     sealing the values that a field stashes only after its first calls
"""
