"""Sealing the values that a field stashes only after its first calls, when it runs without grad.

Only a graph shows which of them are differentiable. So the steps are rehearsed with grad, straight
after the forward pass.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import torch

from aca._adjoint.stores import Store
from aca._adjoint.tape import OpenTape, TapeInputs
from aca._errors import ReplayError
from aca._field.field import without_graph
from aca._field.recorder import Recording
from aca._field.replayer import Cotangents, Replayer, fresh_leaves
from aca._field.trial import leaving_no_trace
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Transform


def seal_late_values(
    recording: Recording, store: Store, open_tape: OpenTape, result_count: int
) -> Recording:
    """The recording once its late values are sealed. The solve has `result_count` results."""
    late = recording.late
    assert late is not None
    replayer = Replayer(recording, [False] * len(recording.tensors), None)

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        with torch.enable_grad():
            slope = without_graph(replayer(t, fresh_leaves(z), transform))
        late.look()
        return slope

    # If the field cannot be replayed, the backward pass will say so.
    with suppress(ReplayError), leaving_no_trace(recording), replayer.replaying(), torch.no_grad():
        no_cotangents: Cotangents = [None] * result_count
        tape = open_tape(TapeInputs(no_cotangents, store.held.copy(), store.rewind, replayer))
        checkpoint = store.held[0]._replace(carried=[])
        for n in range(tape.steps):
            step = tape.take(field, n, checkpoint.state, checkpoint.effects)
            checkpoint = tape.after(n, step)
    any_sealed = late.seal()
    return replace(recording, late=None, stashes_values=any_sealed or recording.stashes_values)
