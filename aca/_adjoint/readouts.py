"""Calling the option `readout` again in a backward pass, one output at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._adjoint.cotangents import ResultsAndCotangents, add
from aca._field.recorder import Recorder
from aca._field.replayer import Cotangents, Replayer, fresh_leaves
from aca._field.side_effects import Snapshot
from aca._stepping.readout import Readout
from aca.solvers.algebra import Scalar, State

_GOLDEN_ANGLE = 2.39996  # its multiples never come back to the same cosine


class ReadoutLog:
    """What a backward pass needs of each call of the readout. The calls are numbered in order."""

    def __init__(self, readout: Readout) -> None:
        self._call = readout.call
        self._effects: list[Snapshot] = []
        """The side effects before each call."""
        self._digests: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._effects)

    def record(self, recorder: Recorder, t: Scalar, z: State) -> State:
        effects = recorder.mark().snapshot
        assert effects is not None
        results = recorder(t, z, self._call)
        self._effects.append(effects)
        self._digests.append(digest(results, z))
        return results

    def replay(self, replayer: Replayer, number: int, t: Scalar, z: State) -> State:
        replayer.effects.restore(self._effects[number])
        return replayer(t, z, self._call)

    def digest_of(self, number: int) -> Tensor:
        return self._digests[number]


@torch.no_grad()
def digest(results: State, z: State) -> Tensor:
    """A few numbers to check a replay against, for results that no later step depends on.

    The size of the state `z` is among them, since a result near zero has the state's rounding.
    """
    numbers = [vector_norm(x, dtype=_summing_dtype(x)) / max(x.numel(), 1) ** 0.5 for x in z]
    for result in results:
        x = result.to(_summing_dtype(result))
        # The weights are uneven, so that the sum changes if elements only trade places.
        weights = torch.arange(x.numel(), dtype=x.real.dtype, device=x.device)
        weighted = x * weights.mul_(_GOLDEN_ANGLE).cos_().view(x.shape)
        numbers += [vector_norm(x), weighted.sum().real]
    return torch.stack([number.to(z[0].device, numbers[0].dtype) for number in numbers])


def _summing_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def pull_one_by_one(
    replayer: Replayer,
    n: int,
    tensors: State,
    read: Callable[[State, int], ResultsAndCotangents],
    outputs: Iterable[int],
) -> Cotangents:
    """The cotangents of some of step n's `tensors`, summed over the `outputs` in that step.

    `read(tensors, output)` computes the readout of one output. Only one has a graph at a time.
    """
    leaves = fresh_leaves(tensors)
    total: Cotangents = [None] * len(leaves)
    for output in outputs:
        with torch.enable_grad():
            results, of_results = read(leaves, output)
        total = add(total, replayer.pull(results, of_results, leaves, step=n))
        del results
    return total
