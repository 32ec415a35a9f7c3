"""How large the local error of a pullback is, relative to the values that it is the error of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._adjoint.cotangents import add
from aca._replay.replayer import Cotangents, Replayer, filled
from aca.solvers.combine import State
from aca.solvers.order import Array
from aca.solvers.samples import sample_norms, sample_size, spread
from aca.solvers.stepper import Damping, Step

# A value that is smaller than this share of its peers counts as that large.
_SMALL_ELEMENT = 1e-3
_SMALL_GRADIENT = 1e-2
_STABLE = 0.1  # a cotangent with a relative error below this has the right order of magnitude


class Pulled(NamedTuple):
    """The result of a pullback, or its error."""

    cotangent: Cotangents
    gradients: Cotangents
    """One for each of the replayer's totals."""


class Explained(NamedTuple):
    """The error that a step's gradient may be expected to have, given the error of its state."""

    of_cotangent: Any = 0.0
    """Relative: a number, or one per sample."""
    of_gradients: Sequence[float] = ()
    """Absolute, for each of the field's tensors."""


class ErrorScale:
    """Sizes the errors of the substeps of one step, for each sample.

    `floor` is a cotangent's negligible size. `batch_dims` is 0 if the state is a single sample.
    """

    def __init__(
        self, replayer: Replayer, z: State, floor: Any, has_shift: bool, batch_dims: int = 0
    ) -> None:
        self._replayer, self._z, self._floor, self._batch_dims = replayer, z, floor, batch_dims
        # The last total is that of the times, if they have one. It follows from the cotangent.
        self._tensors = range(len(replayer.totals) - has_shift)
        self._seen_sizes: list[float] = []

    def relative(
        self, error: Pulled, incoming: Cotangents, pulled: Pulled, explained: Explained
    ) -> Array:
        """The largest relative error of a member's cotangent, or of a tensor's gradient.

        The samples share the gradients of the field's tensors, so those errors count for each.
        """
        of_state, totals = self._of_cotangent(error, incoming, pulled), self._replayer.totals
        tensors = (
            x for i in self._tensors for x in (error.gradients[i], pulled.gradients[i], totals[i])
        )
        of_samples, norms = _read(of_state, list(tensors))
        errors, parts, sums = (norms[i::3] for i in range(3))
        if not all(map(math.isfinite, [of_samples.max(), *errors, *parts])):
            return np.full_like(of_samples, math.inf)
        scales = list(map(max, parts, sums, self._seen_sizes or parts))
        if of_samples.max() < _STABLE:
            # A gradient that starts from nothing has no scale, but for what longer attempts found.
            self._seen_sizes = scales
        least = _SMALL_GRADIENT * max(scales, default=0.0) or 1.0
        excuses = explained.of_gradients or [0.0] * len(errors)
        relative = [
            (e - excused) / max(scale, least)
            for e, scale, excused in zip(errors, scales, excuses, strict=False)
        ]
        return np.maximum(of_samples - explained.of_cotangent, max([0.0, *relative]))

    def _of_cotangent(self, error: Pulled, incoming: Cotangents, pulled: Pulled) -> Tensor:
        z, dims = self._z, self._batch_dims
        before, after = filled(incoming, z), filled(pulled.cotangent, z)
        sizes = [torch.maximum(a.abs(), b.abs()) for a, b in zip(before, after, strict=True)]
        count = math.sqrt(max(sum(sample_size(x, dims) for x in z), 1))
        small = (_SMALL_ELEMENT * sample_norms(sizes, dims) + self._floor) / count
        norms = []
        for part, size in zip(filled(error.cotangent, z), sizes, strict=True):
            unit = (size + spread(small, size)).clamp(min=torch.finfo(size.dtype).tiny)
            norms.append(
                sample_norms([part / unit], dims) / math.sqrt(max(sample_size(part, dims), 1))
            )
        return torch.stack(norms).amax(0) + 0 * small  # which is NaN if the cotangent is inf


def lasting_error(
    replayer: Replayer,
    damping: Damping,
    step: Step,
    slope: State,
    inputs: State,
    n: int,
    error: Pulled,
) -> Pulled:
    """What the steps before step n will leave of its error. `slope` is the step's first.

    The estimate also counts perturbations of the stiff modes, which no earlier step can hand on.
    Their shares in the cotangent and in the gradients are large, and cancel.
    """
    # They can be so large that it takes two steps to damp them.
    once, first = damping.damp(step, filled(error.cotangent, step.z0))
    damped, second = damping.damp(step, once)
    _, more = replayer.pull_apart(slope, add(list(first), list(second)), inputs, n, retain=True)
    return Pulled(list(damped), add(error.gradients, more))


def _read(of_samples: Tensor, tensors: list[Tensor | None]) -> tuple[Array, list[float]]:
    """The values of the first, and the norm of each of the others, with one wait for the device."""
    given = [_stored_elements(x) for x in tensors if x is not None]
    wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in given)
    norms = [vector_norm(x).to(of_samples).reshape(1) for x in wide]
    values = torch.cat([*norms, of_samples.reshape(-1)]).cpu().double().numpy()
    found = iter(values[: len(norms)].tolist())
    return values[len(norms) :], [0.0 if x is None else next(found) for x in tensors]


def _stored_elements(x: Tensor) -> Tensor:
    return x if x.layout == torch.strided else (x.coalesce() if x.is_sparse else x).values()
