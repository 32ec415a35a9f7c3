"""The local error of a step's pullback, measured while the pullback runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from aca._adjoint.cotangents import add, negated
from aca._adjoint.refine.control import (
    FEW_PARAMETERS,
    KINK,
    LOOSE,
    MOST_EXCUSED,
    MOST_WATCHED,
    ROUGHNESS_IF_LARGE,
    ROUGHNESS_IF_SMALL,
    STACKED,
    Estimate,
)
from aca._adjoint.sweep import Pull
from aca._field.replayer import Cotangents, Pulled, filled, fresh_leaves
from aca._problem.problem import Problem
from aca._torch.autograd import next_node_number
from aca._torch.graphs import nodes_since, place_of
from aca.solvers.algebra import Scalar, State, as_float, product, sample_norms, weighted_sum
from aca.solvers.order import Array
from aca.solvers.rosenbrock import ROUNDINGS
from aca.solvers.stepper import Carry, Interval, Step, Stepper, Stepping, Transform, VectorField
from aca.solvers.tolerance import Tolerance
from aca.solvers.transfer import upload

# The local error of a step's pullback, measured while the pullback runs.
#
# An estimator stands in for the stepper while one step is taken again, and then does its pullback.
# It leaves the norms that it needs in one tensor, so that a compiled graph can return them, and so
# that reading them is the step's one wait for the device.

Shares = dict[int, Tensor]
"""For watched tensors, a matrix whose rows are sums of sampled shares of the gradient."""


class Watchlist:
    """The field's tensors whose gradients are watched, by their places in `Pulled.gradients`."""

    def __init__(self, tensors: dict[int, Tensor], is_small: bool) -> None:
        self.tensors, self.is_small = tensors, is_small
        self.by_place = {place_of(x): key for key, x in tensors.items()}
        sizes = [x.numel() * (1 + x.is_complex()) if is_small else 1 for x in tensors.values()]
        self.size = sum(sizes)
        ends = zip(tensors, accumulate(sizes), sizes, strict=True)
        self.columns = {key: range(end - size, end) for key, end, size in ends}
        """Where each tensor's entries are in `Estimate.shares`."""


class Estimator(Stepping, ABC):
    norms: Tensor
    """Rows with an entry per sample, and then rows with one per watched gradient, flattened."""
    rows: int
    """The number of rows of the second kind. The first kind has two more: |z| and |λ|."""

    def __init__(self, stepper: Stepper, batch_dims: int, watched: Watchlist) -> None:
        self._stepper, self._batch_dims = stepper, batch_dims
        self._watched, self._is_small = watched, watched.is_small
        self.skips_unused = False
        """Whether `norms` may leave out the tensors that the step has not used."""
        self._measured: Collection[int] = watched.tensors

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        return self._stepper.start(field, t, z)

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        return self._stepper.error_size(field, step, tolerance)

    @abstractmethod
    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled:
        """Pull back through the step just taken. `inputs` begin with the members of its z0."""

    @abstractmethod
    def _errors(self, rows: Array) -> Sequence[Array]:
        """`Estimate.error` and `Estimate.roughness`, from rows of norms."""

    @np.errstate(all="ignore")
    def estimate(self, has_outputs: bool) -> Estimate:
        columns = [i for key in self._measured for i in self._watched.columns[key]]
        count = self.rows * len(columns)
        norms = self.norms.cpu().numpy().astype(float).ravel()
        of_state, of_shares = norms[: len(norms) - count], norms[len(norms) - count :]
        rows = of_state.reshape(2 + self.rows, -1)
        error, roughness = self._errors(rows[2:])
        shares = np.zeros((self.rows, self._watched.size))
        shares[:, columns] = of_shares.reshape(self.rows, -1)
        share_errors = np.add(*self._errors(shares)) if count else shares[0]
        weight = ROUGHNESS_IF_SMALL if self._is_small else ROUGHNESS_IF_LARGE
        roughness, share_errors = weight * roughness, weight * share_errors
        if not self._is_small:
            # A kink shows a little in the rule for fast modes too. And an output's cotangent enters
            # as a jump, which looks like a kink. Neither is worth a second look in a large model.
            of_kinks = np.minimum(roughness, KINK * rows[1])
            error = np.maximum(error - of_kinks, error / MOST_EXCUSED)
            roughness = roughness - has_outputs * of_kinks
        return Estimate(rows[0], rows[1], error, roughness, shares[0], share_errors)

    def _measure(self, z: State, cotangent: Cotangents, rows: State, shares: Shares) -> None:
        """`rows` are norms by sample."""
        sizes = [self._norm([x.detach() for x in z]), self._norm(filled(cotangent[: len(z)], z))]
        self._keep(torch.stack([*sizes, *rows]), shares)

    def _keep(self, norms: Tensor, shares: Shares) -> None:
        if self.skips_unused:
            self._measured = list(shares)
        if matrices := [shares[i] if i in shares else self._no_shares(i) for i in self._measured]:
            norms = torch.cat([norms.flatten(), _sizes(matrices, self._is_small, norms).flatten()])
        self.norms = norms

    def _no_shares(self, key: int) -> Tensor:
        sample = sampled(self._watched.tensors[key].detach())
        return sample.new_zeros(self.rows, len(sample))

    def _norm(self, members: State) -> Tensor:
        return sample_norms(members, self._batch_dims)


def watched_sizes(gradients: State, is_small: bool) -> Tensor:
    """The size of each element of a small model's gradients, or else of each tensor."""
    return _sizes([sampled(x)[None] for x in gradients], is_small, gradients[0].real)[0]


def _sizes(matrices: State, is_small: bool, like: Tensor) -> Tensor:
    groups = (x.abs() if is_small else x.norm(dim=1, keepdim=True) for x in matrices)
    return torch.cat([x.to(like) for x in groups], 1)


def sampled(x: Tensor) -> Tensor:
    """About `MOST_WATCHED` elements of a tensor, as a real vector of float32 or better."""
    x = x.to_dense() if x.layout != torch.strided else x
    flat = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten()
    if len(flat) > MOST_WATCHED:
        flat = flat[:: len(flat) // MOST_WATCHED | 1]  # odd, so as not to follow one column
    return flat if flat.itemsize >= 4 else flat.float()


# The error estimate that a Runge-Kutta step's pullback gives for free.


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


@dataclass(frozen=True)
class EstimatorFactory:
    """Makes one solve's estimators. It holds no tensor, so it can be part of a graph's key."""

    batch_dims: int
    watches_all: bool
    """Whether to watch the gradients of a network's tensors too."""
    has_layers: bool
    is_loose: bool
    reuses_graphs: bool = False
    """Whether the stages may share a value's graph, so that their shares cannot be told apart."""

    @classmethod
    def of(cls, problem: Problem, reuses_graphs: bool = False) -> EstimatorFactory | None:
        if problem.gradient_control is None:
            return None
        traits, batch_dims = problem.field.traits, int(problem.options.per_sample)
        # A network's features change no faster than the state does, unless it reads t.
        watches_all = traits.reads_time or problem.gradient_control.step_limit is not None
        return cls(batch_dims, watches_all, traits.has_layers, problem.rtol >= LOOSE, reuses_graphs)

    def estimator(self, stepper: Stepper, watched: Watchlist) -> Estimator:
        if stepper.carried_states:
            return LeapfrogEstimator(stepper, self.batch_dims, Watchlist({}, watched.is_small))
        if stepper.has_many_stages:
            return TrapezoidEstimator(stepper, self.batch_dims, watched)
        has_rules = stepper.null_rules is not None and not (watched.size and self.reuses_graphs)
        return (NullRuleEstimator if has_rules else EmbeddedEstimator)(
            stepper, self.batch_dims, watched
        )

    def watched(self, tensors: dict[int, Tensor]) -> Watchlist:
        """`tensors` are the field's, by their places in `Pulled.gradients`."""
        unique = {
            id(x): (i, x) for i, x in tensors.items() if x.layout == torch.strided and x.numel()
        }
        count = sum(x.numel() for _, x in unique.values())
        is_network = self.has_layers or sum(x.dim() > 1 for _, x in unique.values()) > 1
        is_small = count <= (FEW_PARAMETERS if is_network else MOST_WATCHED) and not self.is_loose
        is_watched = is_small or self.watches_all or not is_network
        return Watchlist(dict(unique.values()) if is_watched else {}, is_small)


class EmbeddedEstimator(Estimator):
    """Pulls back a second time, through the method's own error estimate. It serves any method."""

    rows = 2

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: Any = None
    ) -> Step:
        step = self._stepper.step(field, interval, z, carry, choices)
        self._taken = [(field, step, carry.slope)]
        return step

    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled:
        field, step, slope = self._taken.pop()
        z = inputs[: len(step.z1)]
        with torch.enable_grad():
            estimate = self._stepper.errors(field, step)[0]
        found, gradients = pull(results, weights, [*inputs, *step.z1], True)
        cotangent = found[: len(inputs)]
        # The cotangent at the step's end lacks the outputs', and that at its start any fast mode.
        total = add(found[len(inputs) :], cotangent[: len(z)])
        error = pull(estimate, total, z, self._stepper.damping is not None)
        of_z = filled(error.cotangent, z)
        size = self._norm(of_z)
        if (damping := self._stepper.damping) is not None:
            # Count only what earlier steps will leave of the error. That of the stiff modes is
            # large, in the cotangent and in the gradients, and cancels. It may take two steps.
            once, first = damping.damp(step, of_z)
            twice, second = damping.damp(step, once)
            more = pull(slope, add([*first], [*second]), z, False)
            error = Pulled([*twice], add(error.gradients, more.gradients))
            size = self._norm(twice).maximum(size * damping.survival(of_z, once, twice))
        shares = self._shares(gradients, error.gradients)
        if damping is not None and damping.has_mass(step):
            # A loss on a constraint, such as a + b where that is 1, leaves only rounding to pull
            # back. Its error is as large as itself, however short the step.
            eps = max(torch.finfo(x.dtype).eps for x in z)
            noise = ROUNDINGS * eps * self._norm(filled(found[len(inputs) :], z))
            size = (size - noise).clamp(min=0)
            of_loss = (noise * self._norm([x.detach() for x in z])).sum()
            for rows in shares.values():
                rows[1] = (rows[1].abs() - of_loss).clamp(min=0)
        self._measure(z, cotangent, [size, size], shares)
        return Pulled(cotangent, gradients)

    def _shares(self, gradients: Cotangents, errors: Cotangents) -> Shares:
        return {
            i: torch.stack(list(map(sampled, filled([gradients[i], errors[i]], [x, x]))))
            for i, x in self._watched.tensors.items()
            if gradients[i] is not None
        }

    def _errors(self, rows: Array) -> Sequence[Array]:
        return rows[1], 0 * rows[1]


class TrapezoidEstimator(EmbeddedEstimator):
    """Compares the pullback with the trapezoidal rule, as "rkc" does its steps.

    That takes two more evaluations, where a second pullback would go through every stage.
    """

    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled:
        field, step, _ = self._taken.pop()
        # The graph is kept, since a field in unit time shares that of h among its evaluations.
        found, gradients = pull(results, weights, [*inputs, *step.z1], True)

        def pull_slope(t: Scalar, z: State, of_slope: State) -> Pulled:
            z = fresh_leaves(z)
            with torch.enable_grad():
                return pull(field(t, z), [*of_slope], z, True)

        pulled = Pulled(found[: len(inputs)], gradients)
        self.compare(step, found[len(inputs) :], pulled, pull_slope)
        return pulled

    def compare(
        self, step: Step, of_z1: Cotangents, pulled: Pulled, pull_slope: Callable[..., Pulled]
    ) -> None:
        """`pull_slope(t, z, cotangent)` pulls back through one evaluation."""
        _, h, first, last = map(as_float, step.interval)
        of_z0 = pulled.cotangent[: len(step.z0)]
        defect, of_gradients = add(of_z1, negated(of_z0)), negated(pulled.gradients)
        for t, z, cotangent in ((first, step.z0, of_z0), (last, step.z1, of_z1)):
            half = pull_slope(t, z, [h / 2 * x for x in filled(cotangent, z)])
            defect, of_gradients = add(defect, half.cotangent), add(of_gradients, half.gradients)
        size = self._norm(filled(defect, step.z0))
        self._measure(step.z0, of_z0, [size, size], self._shares(pulled.gradients, of_gradients))


class LeapfrogEstimator(Estimator):
    """A leapfrog step has one stage, and so no null rule. That stage's cotangent shows h·ρ.

    The velocity's cotangent shows the parasitic mode, which grows where the true one decays.
    """

    rows = 3

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: Any = None
    ) -> Step:
        def evaluate(t: Scalar, z: State, transform: Transform | None = None) -> State:
            slope = [x.view_as(x) for x in field(t, z, transform)]
            self._stage = [
                *z,
                *(x if x.requires_grad else y for x, y in zip(slope, z, strict=True)),
            ]
            return slope

        self._h = abs(as_float(interval.h))
        return self._stepper.step(evaluate, interval, z, carry, choices)

    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled:
        stage, self._stage = self._stage, []
        found, gradients = pull(results, weights, [*inputs, *stage], False)
        z, cotangent = inputs[: len(stage) // 2], found[: len(inputs)]
        parts = (
            found[len(inputs) : -len(z)],
            found[-len(z) :],
            cotangent[len(z) :] or [None] * len(z),
        )
        of_point, of_slope, of_velocity = (self._norm(filled(part, z)) for part in parts)
        self._measure(z, cotangent, [of_point, of_slope / self._h, of_velocity / self._h], {})
        return Pulled(cotangent, gradients)

    def _errors(self, rows: Array) -> Sequence[Array]:
        rate = rows[0] / (rows[1] + 1e-300)
        return rate**2 * (rows[0] + rows[2]) / 6, 0 * rate
