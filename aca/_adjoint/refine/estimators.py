"""The local error of a step's pullback, measured while the pullback runs.

An estimator stands in for the stepper while one step is taken again, and then does its pullback.
It leaves the norms that it needs in one tensor, so that a compiled graph can return them, and so
that reading them is the step's one wait for the device. `EstimatorFactory` picks the kind of
estimator that suits the method.

Besides the cotangent λ of the step's input, some of the field's gradients are *watched*. A step's
*share* of a gradient is the part that it adds.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node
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
from aca._field.recorder import Recording
from aca._field.replayer import Cotangents, Receiver, filled, fresh_leaves
from aca._problem.problem import Problem
from aca._stepping.dense import is_interpolant_table
from aca._torch.autograd import next_node_number, unrecorded
from aca._torch.graphs import CustomNode, nodes_since, place_of
from aca.solvers.algebra import Scalar, State, as_float, product, sample_norms, weighted_sum
from aca.solvers.null_rules import NullRules
from aca.solvers.order import Array
from aca.solvers.rosenbrock import ROUNDINGS as ROSENBROCK_ROUNDINGS
from aca.solvers.stepper import Carry, Interval, Step, Stepper, Stepping, Transform, VectorField
from aca.solvers.tolerance import Tolerance
from aca.solvers.transfer import upload

_PIECES_PER_STEP = 4
_MOST_RETAINED = 2**13  # elements of a state

Shares = dict[int, Tensor]
"""For watched tensors, a matrix whose rows are sums of sampled shares of the gradient."""


@dataclass(frozen=True)
class EstimatorFactory:
    """Makes one solve's estimators. It holds no tensor, so it can be part of a graph's key."""

    batch_dims: int
    watches_all: bool
    """Whether to watch the gradients of a network's tensors too."""
    has_layers: bool
    is_loose: bool
    may_retain: bool
    """Whether a step's graph may stay until its pullback is judged. Not if it is likely large."""
    reuses_graphs: bool = False
    """Whether the stages may share a value's graph, so that their shares cannot be told apart."""

    @classmethod
    def of(cls, problem: Problem, reuses_graphs: bool = False) -> EstimatorFactory | None:
        if problem.gradient_control is None:
            return None
        traits = problem.field.traits
        elements = sum(shape.numel() for shape in problem.field.layout.shapes)
        return cls(
            batch_dims=1 if problem.options.per_sample else 0,
            # A network's features change no faster than the state does, unless it reads t.
            watches_all=traits.reads_time or problem.gradient_control.step_limit is not None,
            has_layers=traits.has_layers,
            is_loose=problem.rtol >= LOOSE,
            may_retain=elements <= _MOST_RETAINED and not traits.has_layers,
            reuses_graphs=reuses_graphs,
        )

    def estimator(self, stepper: Stepper, watched: Watchlist, is_read: bool = False) -> Estimator:
        """`is_read` says that outputs inside the step may blur the estimate."""
        if stepper.carried_states:
            return LeapfrogEstimator(stepper, self.batch_dims, Watchlist({}, watched.is_small))
        if stepper.has_many_stages:
            return TrapezoidEstimator(stepper, self.batch_dims, watched)
        if stepper.null_rules is None or (watched.size and self.reuses_graphs):
            return EmbeddedEstimator(stepper, self.batch_dims, watched)
        if is_read and self.may_retain:
            return RepeatingEstimator(stepper, self.batch_dims, watched)
        return NullRuleEstimator(stepper, self.batch_dims, watched)

    def watched(self, tensors: dict[int, Tensor]) -> Watchlist:
        """`tensors` are the field's, by their indices in the totals."""
        by_id = {
            id(x): (i, x) for i, x in tensors.items() if x.layout == torch.strided and x.numel()
        }
        unique = dict(by_id.values())
        count = sum(x.numel() for x in unique.values())
        matrices = [x for x in unique.values() if x.dim() > 1]
        is_network = self.has_layers or len(matrices) > 1
        most_if_small = FEW_PARAMETERS if is_network else MOST_WATCHED
        # Any one coefficient of a forcing may be the fast one, however many there are.
        is_forced = self.watches_all and not is_network
        is_small = (count <= most_if_small or is_forced) and not self.is_loose
        is_watched = is_small or self.watches_all or not is_network
        return Watchlist(unique if is_watched else {}, is_small)


def worth_watching(
    tensors: dict[int, Tensor], recording: Recording, steps: int
) -> dict[int, Tensor]:
    """Those of a recording's `tensors` whose gradients matter element by element.

    Another solve's dense output is a smooth function cut into pieces. The errors of the pieces'
    gradients cancel, unless this solve's `steps` are too few to follow that function.
    """

    def is_followed(table: Tensor) -> bool:
        is_table = not table.is_leaf and is_interpolant_table(table)
        return is_table and len(table) <= _PIECES_PER_STEP * steps

    return {i: x for i, x in tensors.items() if not is_followed(recording.tensors[i])}


class Watchlist:
    """The field's tensors whose gradients are watched, by their indices in the totals."""

    def __init__(self, tensors: dict[int, Tensor], is_small: bool) -> None:
        self.tensors = tensors
        self.is_small = is_small
        """Whether each real number is watched on its own, and not each tensor as a whole."""
        self.by_place = {place_of(x): key for key, x in tensors.items()}
        self.columns: dict[int, range] = {}
        """Where each tensor's entries are in `Estimate.shares`."""
        self.size = 0
        for key, x in tensors.items():
            count = 1
            if is_small:
                numbers = 2 * x.numel() if x.is_complex() else x.numel()
                count = len(range(0, numbers, _stride(numbers)))
            self.columns[key] = range(self.size, self.size + count)
            self.size += count
        self._blank_samples: dict[int, Tensor] = {}

    def blank_sample(self, key: int) -> Tensor:
        """A tensor like a sample of this one. A sharded weight has no memory to take that from."""
        if key not in self._blank_samples:
            x = self.tensors[key]
            self._blank_samples[key] = sampled(x.new_zeros(()).expand(x.shape))
        return self._blank_samples[key]


class Estimator(Stepping, ABC):
    """Serves one step: take the step through it, `pull` back, and then read the `estimate`."""

    norms: Tensor
    """Rows with an entry per sample, and then rows with one per watched gradient, flattened."""
    rows: int
    """The number of rows of the second kind. The first kind has two more: |z| and |λ|."""

    def __init__(self, stepper: Stepper, batch_dims: int, watched: Watchlist) -> None:
        self._stepper = stepper
        self._batch_dims = batch_dims
        self._watched = watched
        self._is_small = watched.is_small
        self.skips_unused = False
        """Whether `norms` may leave out the tensors that the step has not used."""
        self._measured: Collection[int] = watched.tensors

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        return self._stepper.start(field, t, z)

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        return self._stepper.error_size(field, step, tolerance)

    @abstractmethod
    def pull(self, pull: Pull, results: State, of_results: Cotangents, inputs: State) -> Cotangents:
        """Pull back through the step just taken. `inputs` begin with the members of its z0."""

    def without_outputs(self) -> Estimate | None:
        """The estimate with the outputs' cotangents moved to the step's end, if that is cheap."""
        return None

    @abstractmethod
    def _errors(self, rows: Array) -> Sequence[Array]:
        """`Estimate.error` and `Estimate.roughness`, from rows of norms."""

    @np.errstate(all="ignore")
    def estimate(self, has_outputs: bool) -> Estimate:
        """Read `norms` on the host. `has_outputs` says that outputs inside the step had a part."""
        columns = [i for key in self._measured for i in self._watched.columns[key]]
        norms = self.norms.numpy(force=True).astype(float).ravel()
        first_share = len(norms) - self.rows * len(columns)

        by_sample = norms[:first_share].reshape(2 + self.rows, -1)
        state = by_sample[0]
        cotangent = by_sample[1]
        error, roughness = self._errors(by_sample[2:])

        weight = ROUGHNESS_IF_SMALL if self._is_small else ROUGHNESS_IF_LARGE
        roughness = weight * roughness

        shares = np.zeros(self._watched.size)
        share_errors = shares
        if columns:
            by_gradient = np.zeros((self.rows, self._watched.size))
            by_gradient[:, columns] = norms[first_share:].reshape(self.rows, -1)
            shares = by_gradient[0]
            share_errors = weight * np.add(*self._errors(by_gradient))

        if not self._is_small:
            # A kink shows a little in the rule for fast modes too. And an output's cotangent enters
            # as a jump, which looks like a kink. Neither is worth a second look in a large model.
            of_kinks = np.minimum(roughness, KINK * cotangent)
            error = np.maximum(error - of_kinks, error / MOST_EXCUSED)
            # A product with 0 still passes on the NaN of an overflow.
            excused = 1 if has_outputs else 0
            roughness = roughness - excused * of_kinks
        return Estimate(state, cotangent, error, roughness, shares, share_errors)

    def _measure(self, z: State, cotangent: Cotangents, rows: State, shares: Shares) -> None:
        """Set `norms`, given the step's input and its cotangent. `rows` are norms by sample."""
        sizes = [self._norm([x.detach() for x in z]), self._norm(filled(cotangent[: len(z)], z))]
        self._set_norms(torch.stack([*sizes, *rows]), shares)

    def _set_norms(self, norms: Tensor, shares: Shares) -> None:
        """`norms` has the rows with an entry per sample. Those of the shares are appended."""
        if self.skips_unused:
            self._measured = list(shares)
        matrices = [shares[i] if i in shares else self._no_shares(i) for i in self._measured]
        if matrices:
            norms = torch.cat([norms.flatten(), _sizes(matrices, self._is_small, norms).flatten()])
        self.norms = norms

    def _no_shares(self, key: int) -> Tensor:
        sample = self._watched.blank_sample(key)
        return sample.new_zeros(self.rows, len(sample))

    def _norm(self, members: State) -> Tensor:
        return sample_norms(members, self._batch_dims)


def watched_sizes(gradients: State, is_small: bool) -> Tensor:
    """The size of each element of a small model's gradients, or else of each tensor."""
    return _sizes([sampled(x)[None] for x in gradients], is_small, gradients[0].real)[0]


def _sizes(matrices: State, is_small: bool, like: Tensor) -> Tensor:
    """Side by side, the size of each element of the matrices, or else of each of their rows."""
    groups = (x.abs() if is_small else x.norm(dim=1, keepdim=True) for x in matrices)
    return torch.cat([x.to(like) for x in groups], 1)


def sampled(x: Tensor) -> Tensor:
    """About `MOST_WATCHED` elements of a tensor, as a real vector of float32 or better."""
    if x.layout != torch.strided:
        x = x.to_dense()
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    flat = x.flatten()
    if len(flat) > MOST_WATCHED:
        flat = flat[:: _stride(len(flat))]
    return flat if flat.itemsize >= 4 else flat.float()


def _stride(numbers: int) -> int:
    return (numbers // MOST_WATCHED) | 1  # odd, so as not to follow one column


class NullRuleEstimator(Estimator):
    """Applies a Runge-Kutta method's null rules, which takes no further evaluation or pullback."""

    def __init__(self, stepper: Stepper, batch_dims: int, watched: Watchlist) -> None:
        super().__init__(stepper, batch_dims, watched)
        assert stepper.null_rules is not None
        self._rules = stepper.null_rules
        self.rows = len(self._rules.weights)
        self._stages: list[Cotangents] = []
        """The cotangent of each stage's input, which hooks put here.

        Asking autograd for them would mean holding the inputs' nodes. That would keep alive graphs
        that the step's result does not need, such as a flow's divergence at a stage of weight 0.
        """
        self._retains = False
        self._shares: Shares = {}
        self._weights: dict[tuple[torch.dtype, torch.device], Sequence[Tensor]] = {}
        """The rules' weights for each stage, by dtype and device."""

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        # An alias keeps the first stage's cotangent apart from the rest of that of z.
        return self._stepper.start(partial(self._evaluate, field), t, [x.view_as(x) for x in z])

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: object = None
    ) -> Step:
        return self._stepper.step(partial(self._evaluate, field), interval, z, carry, choices)

    def pull(self, pull: Pull, results: State, of_results: Cotangents, inputs: State) -> Cotangents:
        for stage in self._stages:  # a field that calls autograd may have set off the hooks
            stage[:] = [None] * len(stage)
        pulled = pull(results, of_results, inputs, self._retains)
        self.measure(inputs[: len(self._stages[0])], pulled)
        return pulled

    def watch_stage(self, inputs: list[Node | None]) -> list[RemovableHandle]:
        """Begin the next stage, given the nodes of its input's members."""
        of_input: Cotangents = [None] * len(inputs)
        self._stages.append(of_input)
        return [
            node.register_prehook(partial(_note_cotangent, of_input, member))
            for member, node in enumerate(inputs)
            if node is not None
        ]

    def watch_shares(self, nodes: list[Node]) -> list[RemovableHandle]:
        """Hook the latest stage's nodes, to see its shares before autograd adds them to others."""
        if not self._watched.size:
            return []
        stage = len(self._stages) - 1
        handles = []
        for node in nodes:
            if hasattr(node, "share_watch"):  # a whole evaluation, which passes no share on
                node.share_watch = self.stage_watch(stage)
                continue
            for edge, earlier in enumerate(node.next_functions):
                key = self._watched.by_place.get(earlier)
                if key is not None:
                    sums, weights = self._sums_for(key, stage)
                    handles.append(node.register_hook(partial(_on_gradients, sums, weights, edge)))
        return handles

    def stage_watch(self, stage: int) -> Receiver | None:
        """In place of those hooks: a receiver for the shares of one evaluation's pullback."""

        def watch(key: int, share: Tensor) -> None:
            if key in self._watched.tensors:
                _add_share(*self._sums_for(key, stage), share)

        return watch if self._watched.size else None

    def add_stage(self, of_input: Cotangents) -> None:
        """In place of `watch_stage`: note each stage's cotangent, from the last to the first."""
        self._stages.insert(0, of_input)

    def measure(self, z: State, cotangent: Cotangents) -> None:
        """Call this after the pullback, with the step's input and its cotangent."""
        stages = [filled(stage, z) for stage in self._stages]
        self._stages = []
        shares = self._shares
        if len(z) == 1 and z[0].is_cpu and z[0].numel() <= STACKED:
            self._set_norms(self._stacked_norms([z, filled(cotangent[:1], z), *stages]), shares)
        else:
            rows = [self._norm(weighted_sum(1.0, terms, stages)) for terms in self._rules.terms]
            self._measure(z, cotangent, rows, shares)

    def _stacked_norms(self, states: list[State]) -> Tensor:
        """The same norms in three operations, given z, its cotangent and those of the stages."""
        rows = torch.stack([x for (x,) in states]).detach()
        weights = _stacked_weights(self._rules, rows.dtype)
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
        kind = (sums.dtype, sums.device)
        if kind not in self._weights:
            self._weights[kind] = upload(self._rules.weights.T, *kind).unbind()
        return sums, self._weights[kind][stage]


class _Pulled(NamedTuple):
    """A pullback whose graph has been kept."""

    pull: Pull
    z: State
    of_z: Cotangents
    of_slopes: list[Cotangents]
    of_stages: list[Cotangents]
    """Of the stages' inputs. The hooks on the graph write into these lists."""


class RepeatingEstimator(NullRuleEstimator):
    """Keeps the step's graph, so that `without_outputs` takes no evaluation."""

    _step: Step
    _first_node: int
    _pulled: _Pulled | None = None

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        self._first_node = next_node_number()
        return super().start(field, t, z)

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: object = None
    ) -> Step:
        step = super().step(field, interval, z, carry, choices)
        # The backward of a custom Function, or of compiled code, may use up what it has saved.
        nodes = nodes_since(self._first_node, step.z1)
        self._retains = not any(isinstance(node, CustomNode) for node in nodes)
        if self._retains:
            self._step = step
        return step

    def pull(self, pull: Pull, results: State, of_results: Cotangents, inputs: State) -> Cotangents:
        if not self._retains:
            return super().pull(pull, results, of_results, inputs)
        of_stages = self._stages
        slopes = self._step.stages[: len(of_stages)]
        pullable = [x for slope in slopes for x in slope if x.requires_grad]
        found = super().pull(pull, results, of_results, [*inputs, *pullable])
        by_id = dict(zip(map(id, pullable), found[len(inputs) :], strict=True))
        of_slopes = [[by_id.get(id(x)) for x in slope] for slope in slopes]
        members = len(self._step.z1)
        self._pulled = _Pulled(pull, inputs[:members], found[:members], of_slopes, of_stages)
        return found[: len(inputs)]

    def without_outputs(self) -> Estimate | None:
        """With λ the cotangent of the step's result, and c those of its outputs at the fractions θ,
        this pulls back λ + Σ (1 + θ)/2·c, as `Substeps.of_outputs` weights them.

        The first pullback has the parts of that sum. With g_i the cotangent of stage i's input, at
        the fraction s_i, and k_i that of its slope:

            λ + Σ c   = (the cotangent of z) - Σ g_i
            λ + Σ θ·c = Σ k_i / h - Σ s_i·g_i
        """
        if self._pulled is None:  # the step was pulled back in another way
            return None
        pull, z, of_z, of_slopes, of_stages = self._pulled
        h = as_float(self._step.interval.h) or 1
        weights = [1, *[1 / h] * len(of_slopes), *(-1 - self._rules.nodes).tolist()]
        parts = [filled(x, z) for x in (of_z, *of_slopes, *of_stages)]
        moved = weighted_sum(0.5, tuple(enumerate(weights)), parts)
        self._stages = of_stages
        for sums in self._shares.values():
            sums.zero_()
        super().pull(pull, self._step.z1, [*moved], z)
        return self.estimate(has_outputs=False)


@lru_cache(maxsize=64)
def _stacked_weights(rules: NullRules, dtype: torch.dtype) -> Tensor:
    with unrecorded():  # a tracer must not take a constant that outlives it for one of its own
        return torch.from_numpy(rules.after_two).to(dtype)


def _note_cotangent(cotangent: Cotangents, member: int, given: tuple[Tensor | None, ...]) -> None:
    cotangent[member] = given[0]


def _on_gradients(
    sums: Tensor, weights: Tensor, edge: int, gradients: Cotangents, _: Cotangents
) -> None:
    if (share := gradients[edge]) is not None:
        _add_share(sums, weights, share)


def _add_share(sums: Tensor, weights: Tensor, share: Tensor) -> None:
    if share.layout == torch.strided:
        sums.addr_(weights, sampled(share))


class SampledShares(dict[int, Tensor]):
    """A `Receiver` that sums samples of the watched tensors' shares, and holds no whole one."""

    def __init__(self, watched: Watchlist) -> None:
        self._watched = watched.tensors

    def __call__(self, key: int, share: Tensor) -> None:
        if key in self._watched:
            sample = sampled(share)
            self[key] = self[key] + sample if key in self else sample.clone()


class EmbeddedEstimator(Estimator):
    """Pulls back a second time, through the method's own error estimate. It serves any method."""

    rows = 2

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: object = None
    ) -> Step:
        step = self._stepper.step(field, interval, z, carry, choices)
        self._taken = [(field, step, carry.slope)]  # `pull` pops it, so that the graph can go
        return step

    def pull(self, pull: Pull, results: State, of_results: Cotangents, inputs: State) -> Cotangents:
        field, step, slope = self._taken.pop()
        z = inputs[: len(step.z1)]
        with torch.enable_grad():
            estimate = self._stepper.errors(field, step)[0]
        own = self.new_samples()
        errors = self.new_samples()
        found = pull(results, of_results, [*inputs, *step.z1], True, own)
        cotangent = found[: len(inputs)]
        of_z1 = found[len(inputs) :]
        # The cotangent at the step's end lacks the outputs', and that at its start any fast mode.
        total = add(of_z1, cotangent[: len(z)])
        damping = self._stepper.damping
        retains = damping is not None
        of_z = filled(pull(estimate, total, z, retains, errors, adds=False), z)
        size = self._norm(of_z)
        if damping is not None:
            # Count only what earlier steps will leave of the error. That of the stiff modes is
            # large, in the cotangent and in the gradients, and cancels. It may take two steps.
            once, of_first_slope = damping.damp(step, of_z)
            twice, of_second_slope = damping.damp(step, once)
            of_slope = add(list(of_first_slope), list(of_second_slope))
            pull(slope, of_slope, z, False, errors, adds=False)
            size = self._norm(twice).maximum(size * damping.survival(of_z, once, twice))
        shares = self._shares(own, errors)
        if damping is not None and damping.has_mass(step):
            # A loss on a constraint, such as a + b where that is 1, leaves only rounding to pull
            # back. Its error is as large as itself, however short the step.
            eps = max(torch.finfo(x.dtype).eps for x in z)
            noise = ROSENBROCK_ROUNDINGS * eps * self._norm(filled(of_z1, z))
            size = (size - noise).clamp(min=0)
            of_loss = (noise * self._norm([x.detach() for x in z])).sum()
            for rows in shares.values():
                rows[1] = (rows[1].abs() - of_loss).clamp(min=0)
        self._measure(z, cotangent, [size, size], shares)
        return cotangent

    def new_samples(self) -> SampledShares:
        return SampledShares(self._watched)

    def _shares(self, own: SampledShares, errors: SampledShares) -> Shares:
        """Two rows for each watched tensor that the step has used: its share, and its error."""
        shares: Shares = {}
        for key in filter(own.__contains__, self._watched.tensors):
            error = errors[key] if key in errors else torch.zeros_like(own[key])
            shares[key] = torch.stack([own[key], error])
        return shares

    def _errors(self, rows: Array) -> Sequence[Array]:
        return rows[1], 0 * rows[1]


class TrapezoidEstimator(EmbeddedEstimator):
    """Compares the pullback with the trapezoidal rule, as "rkc" does its steps.

    That takes two more evaluations, where a second pullback would go through every stage.
    """

    def pull(self, pull: Pull, results: State, of_results: Cotangents, inputs: State) -> Cotangents:
        field, step, _ = self._taken.pop()
        own = self.new_samples()
        # The graph is retained, since a field in unit time shares that of h among its evaluations.
        found = pull(results, of_results, [*inputs, *step.z1], True, own)

        def pull_slope(t: Scalar, z: State, of_slope: State, watch: Receiver) -> Cotangents:
            z = fresh_leaves(z)
            with torch.enable_grad():
                return pull(field(t, z), [*of_slope], z, True, watch, adds=False)

        cotangent = found[: len(inputs)]
        self.compare(step, found[len(inputs) :], cotangent[: len(step.z0)], own, pull_slope)
        return cotangent

    def compare(
        self,
        step: Step,
        of_z1: Cotangents,
        of_z0: Cotangents,
        own: SampledShares,
        pull_slope: Callable[[Scalar, State, State, Receiver], Cotangents],
    ) -> None:
        """Measure the defect λ1 - λ0 + h/2·(J0ᵀ·λ0 + J1ᵀ·λ1), and the like for the gradients.

        λ1 is `of_z1`, λ0 is `of_z0`, and `own` has the step's shares. `pull_slope(t, z, cotangent,
        watch)` pulls back through one evaluation, which applies the transposed Jacobian J there.
        """
        _, h, first, last = map(as_float, step.interval)
        defect = add(of_z1, negated(of_z0))
        share_defects = self.new_samples()
        share_defects.update({key: -sample for key, sample in own.items()})
        for t, z, cotangent in ((first, step.z0, of_z0), (last, step.z1, of_z1)):
            of_slope = [h / 2 * x for x in filled(cotangent, z)]
            defect = add(defect, pull_slope(t, z, of_slope, share_defects))
        size = self._norm(filled(defect, step.z0))
        self._measure(step.z0, of_z0, [size, size], self._shares(own, share_defects))


class LeapfrogEstimator(Estimator):
    """A leapfrog step has one stage, and so no null rule. That stage's cotangent shows h·ρ.

    The velocity's cotangent shows the parasitic mode, which grows where the true one decays.
    """

    rows = 3

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: object = None
    ) -> Step:
        def evaluate(t: Scalar, z: State, transform: Transform | None = None) -> State:
            slope = [x.view_as(x) for x in field(t, z, transform)]
            # Only a tensor that requires grad can be pulled back to, so z stands in for the others.
            pullable = [x if x.requires_grad else y for x, y in zip(slope, z, strict=True)]
            self._stage = [*z, *pullable]
            return slope

        self._h = abs(as_float(interval.h))
        return self._stepper.step(evaluate, interval, z, carry, choices)

    def pull(self, pull: Pull, results: State, of_results: Cotangents, inputs: State) -> Cotangents:
        stage = self._stage
        self._stage = []
        members = len(stage) // 2
        found = pull(results, of_results, [*inputs, *stage], False)
        z = inputs[:members]
        cotangent = found[: len(inputs)]
        of_stage = found[len(inputs) :]
        of_point = self._norm(filled(of_stage[:members], z))
        of_slope = self._norm(filled(of_stage[members:], z))
        of_velocity = self._norm(filled(cotangent[members:] or [None] * members, z))
        self._measure(z, cotangent, [of_point, of_slope / self._h, of_velocity / self._h], {})
        return cotangent

    def _errors(self, rows: Array) -> Sequence[Array]:
        of_point, of_slope, of_velocity = rows
        rate = of_point / (of_slope + 1e-300)  # h·ρ
        return rate**2 * (of_point + of_velocity) / 6, 0 * rate
