"""What some options add to a backward pass. Bound to its first arguments, each is a wrapper."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from aca._adjoint.stores import Store
from aca._adjoint.sweep import Sweep
from aca._adjoint.tape import TapeInputs
from aca._errors import Interrupted
from aca._field.replayer import Cotangents
from aca._stepping.dense import Reading, Readings
from aca._stepping.progress import time_bar

GiveUp = Callable[[list[int], Cotangents, list[Reading]], tuple[Cotangents, list[Reading]]]
"""Marks samples as failed, and returns the cotangents and the readings without theirs."""


def with_readings(readings: Readings, sweep: Sweep, inputs: TapeInputs) -> Cotangents | None:
    """Tell the tape where dense output was read, so that those steps can be refined."""
    return sweep(inputs._replace(readings=readings.take()))


def giving_up(give_up: GiveUp, store: Store, sweep: Sweep, inputs: TapeInputs) -> Cotangents | None:
    """For on_failure="stop": when a sample's gradient fails, begin again without that sample."""
    given_up: set[int] = set()
    while True:
        # A sweep uses up its checkpoints.
        lasting = store.only_lasting(inputs.checkpoints)
        try:
            return sweep(inputs)
        except Interrupted as cause:
            if given_up.issuperset(cause.samples):
                raise
            given_up.update(cause.samples)
            cotangents, readings = give_up(cause.samples, inputs.cotangents, inputs.readings)
        inputs = inputs._replace(cotangents=cotangents, readings=readings, checkpoints=lasting)
        inputs.replayer.totals.clear()


def with_progress(times: Sequence[float], sweep: Sweep, inputs: TapeInputs) -> Cotangents | None:
    if torch.is_grad_enabled():  # under `create_graph` the steps are taken forwards
        return sweep(inputs)
    with time_bar("backward", times[-1], times[0]) as show:
        return sweep(inputs._replace(show_progress=show))
