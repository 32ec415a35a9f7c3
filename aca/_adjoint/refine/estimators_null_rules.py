"""The error estimate that a Runge-Kutta step's pullback gives for free."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from aca._adjoint.refine.control import STACKED
from aca._adjoint.refine.estimators_estimator import Estimator, Shares, sampled
from aca._adjoint.sweep import Pull
from aca._field.replayer import Cotangents, Pulled, filled
from aca._torch.autograd import next_node_number
from aca._torch.graphs import nodes_since
from aca.solvers.algebra_combine import Scalar, State, weighted_sum
from aca.solvers.algebra_product import product
from aca.solvers.algebra_samples import sample_norms
from aca.solvers.order import Array
from aca.solvers.stepper import Carry, Interval, Step, Stepper, Transform, VectorField
from aca.solvers.transfer import upload


class NullRuleEstimator(Estimator):
    """Applies a Runge-Kutta method's null rules, which takes no further evaluation or pullback."""

    def __init__(self, stepper: Stepper, *settings: Any) -> None:
        super().__init__(stepper, *settings)
        assert stepper.null_rules is not None
        self._rules = stepper.null_rules
        self.rows = len(self._rules.weights)
        self._stages: list[Cotangents] = []
        """The cotangent of each stage's input. Hooks put it here, and keep no graph alive."""
        self._shares: Shares = {}
        self._weights: dict[Any, Sequence[Tensor]] = {}
        """Those of each stage, by dtype and device."""

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        # An alias keeps the first stage's cotangent apart from the rest of that of z.
        return self._stepper.start(partial(self._evaluate, field), t, [x.view_as(x) for x in z])

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: Any = None
    ) -> Step:
        return self._stepper.step(partial(self._evaluate, field), interval, z, carry, choices)

    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled:
        for stage in self._stages:  # a field that calls autograd may have set off the hooks
            stage[:] = [None] * len(stage)
        cotangent, gradients = pull(results, weights, inputs, False)
        self.measure(inputs[: len(self._stages[0])], cotangent)
        return Pulled(cotangent, gradients)

    def watch_stage(self, inputs: list[Any]) -> list[RemovableHandle]:
        """Begin the next stage, given the nodes of its inputs."""
        of_input = Cotangents([None] * len(inputs))
        self._stages.append(of_input)
        return [
            node.register_prehook(partial(_store, of_input, member))
            for member, node in enumerate(inputs)
            if node is not None
        ]

    def watch_shares(self, nodes: list[Any]) -> list[RemovableHandle]:
        """Autograd adds up the stages' shares of a gradient. Hooks see them before it does."""
        stage = len(self._stages) - 1
        return [
            node.register_hook(partial(_on_gradients, *self._sums_for(key, stage), edge))
            for node in (nodes if self._watched.size else ())
            for edge, earlier in enumerate(node.next_functions)
            if (key := self._watched.by_place.get(earlier)) is not None
        ]

    def add_stage(self, stage: int, pulled: Pulled) -> None:
        """In place of the hooks: note each evaluation's pullback, from the last to the first."""
        self._stages.insert(0, pulled.cotangent)
        for key in self._watched.tensors:
            if (share := pulled.gradients[key]) is not None:
                _add_share(*self._sums_for(key, stage), share)

    def measure(self, z: State, cotangent: Cotangents) -> None:
        """Call this after the pullback, with the step's input and its cotangent."""
        stages, self._stages = [filled(stage, z) for stage in self._stages], []
        shares = self._shares
        if len(z) == 1 and z[0].is_cpu and z[0].numel() <= STACKED:
            self._keep(self._stacked_norms([z, filled(cotangent[:1], z), *stages]), shares)
        else:
            rows = [self._norm(weighted_sum(1.0, terms, stages)) for terms in self._rules.terms]
            self._measure(z, cotangent, rows, shares)

    def _stacked_norms(self, states: list[State]) -> Tensor:
        """The same norms in three operations, given z, its cotangent and those of the stages."""
        rows = torch.stack([x for (x,) in states]).detach()
        weights = torch.from_numpy(self._rules.after_two).to(rows.dtype)
        sums = product(weights, rows.flatten(1) if rows.dim() > 1 else rows[:, None])
        return sample_norms([sums.view(len(sums), *rows.shape[1:])], 1 + self._batch_dims)

    def _errors(self, rows: Array) -> Sequence[Array]:
        return self._rules.errors(rows)

    def _evaluate(
        self, field: VectorField, t: Scalar, z: State, transform: Transform | None = None
    ) -> State:
        self.watch_stage([x.grad_fn for x in z])
        if not self._watched.size:
            return field(t, z, transform)
        first_node = next_node_number()
        slope = [x if x.grad_fn else x.view_as(x) for x in field(t, z, transform)]
        self.watch_shares(nodes_since(first_node, slope))
        return slope

    def _sums_for(self, key: int, stage: int) -> tuple[Tensor, Tensor]:
        """The sums of a tensor's shares, and the weights with which this stage adds to them."""
        if key not in self._shares:
            self._shares[key] = self._no_shares(key)
        sums = self._shares[key]
        if (kind := (sums.dtype, sums.device)) not in self._weights:
            self._weights[kind] = upload(self._rules.weights.T, *kind).unbind()
        return sums, self._weights[kind][stage]


def _store(cotangent: Cotangents, member: int, given: tuple[Tensor | None, ...]) -> None:
    cotangent[member] = given[0]


def _on_gradients(sums: Tensor, weights: Tensor, edge: int, gradients: Cotangents, _: Any) -> None:
    if (share := gradients[edge]) is not None:
        _add_share(sums, weights, share)


def _add_share(sums: Tensor, weights: Tensor, share: Tensor) -> None:
    if share.layout == torch.strided:
        sums.addr_(weights, sampled(share))
