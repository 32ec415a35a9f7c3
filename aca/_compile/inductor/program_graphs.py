"""What all traced functions share. They take and return flat lists of tensors.

The field's own tensors are passed last. The tracer recognises them when the field reaches for them.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.refine.estimators import EstimatorFactory
from aca._compile.cache import NotCompilable
from aca._field.replayer import Pulled, with_weights
from aca.solvers.algebra_combine import State
from aca.solvers.stepper import Stepper


class TracedPull:
    """The pullback of one step in a graph. Take the step by `estimator`, if there is one."""

    def __init__(
        self, estimators: EstimatorFactory | None, stepper: Stepper, tensors: State
    ) -> None:
        by_place = dict(enumerate(tensors))
        self.estimator = (
            estimators.estimator(stepper, estimators.watched(by_place)) if estimators else None
        )
        self._tensors = tensors

    def __call__(
        self, results: State, cotangents: State, z: State, times: State, totals: State
    ) -> State:
        """The cotangent of z, the new totals, those of the times, and the estimator's norms."""
        arguments: Any = results, cotangents, [*z, *times]
        pulled: Any = (
            self.estimator.pull(self._pull, *arguments)
            if self.estimator
            else self._pull(*arguments)
        )
        of_z, of_times = pulled.cotangent[: len(z)], pulled.cotangent[len(z) :]
        norms = [self.estimator.norms] if self.estimator else []
        return [*of_z, *added(totals, pulled.gradients), *of_times, *norms]

    def _pull(self, results: State, cotangents: Any, inputs: State, retain: bool = True) -> Pulled:
        found = gradients_of(results, cotangents, [*inputs, *self._tensors])
        return Pulled([*found[: len(inputs)]], [*found[len(inputs) :]])


def gradients_of(results: State, cotangents: State, targets: list[Tensor]) -> list[Tensor]:
    results, weights = with_weights(results, list(cotangents))
    gradients = torch.autograd.grad(
        results, targets, weights, retain_graph=True, materialize_grads=True
    )
    if any(gradient.is_sparse for gradient in gradients):
        raise NotCompilable("it has a sparse gradient")
    return list(gradients)


def added(totals: list[Tensor], parts: list[Tensor]) -> list[Tensor]:
    return [a + b for a, b in zip(totals, parts, strict=True)]


def take(inputs: Iterator[Tensor], count: int) -> list[Tensor]:
    return list(islice(inputs, count))
