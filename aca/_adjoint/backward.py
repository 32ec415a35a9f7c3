"""The backward pass of a solve, and the autograd Function that joins it to the caller's graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from aca._adjoint.cotangents import any_batched
from aca._adjoint.drivers import ForwardPass
from aca._adjoint.out_of_memory import advise_in_backward
from aca._adjoint.refine.refiner import Refinement, Refiner, Splits
from aca._adjoint.refine.strategies import sweep_with_large_gradients
from aca._adjoint.refine.substeps import Substeps
from aca._adjoint.stagewise import stage_by_stage
from aca._adjoint.stores import Store
from aca._adjoint.sweep import (
    Pullback,
    Sweep,
    SweepWrapper,
    differentiable_sweep,
    sweep,
    whole_step,
)
from aca._adjoint.tape import Checkpoints, OpenTape, StepInput, Tape, TapeInputs
from aca._errors import Interrupted, SolveError
from aca._field.recorder import Recording
from aca._field.replayer import Cotangents, Replayer
from aca._field.sharding import ShardedReplayer
from aca._problem.problem import Problem
from aca._solution import Solution
from aca._stats import Stats
from aca._torch.autograd import differentiated_by_caller, graph_is_retained, release_saved_tensors
from aca._torch.interrupts import holding_signals, is_given_signals
from aca._torch.transforms import untraced
from aca.solvers.algebra import State


@dataclass(frozen=True)
class Sweeper:
    """The usual `Sweep`: it takes the recorded steps again, from the last to the first."""

    open_tape: OpenTape
    pullback: Pullback
    refinement: Refinement | None
    """None if the gradient's error is not controlled, as with fixed steps."""

    @classmethod
    def of(
        cls, problem: Problem, forward: ForwardPass, recording: Recording, is_stagewise: bool
    ) -> Sweeper:
        by_stages = is_stagewise or problem.stepper.has_many_stages
        refinement = Refinement.of(
            problem,
            forward.stats,
            partial(forward.open_substeps, by_stages=by_stages),
            recording.stages_share_graphs,
            forward.always_refined,
        )
        pullback = stage_by_stage if by_stages else whole_step
        return cls(forward.open_tape, pullback, refinement)

    def __call__(self, inputs: TapeInputs) -> Cotangents:
        if is_higher_order(inputs.cotangents):
            return self.sweep_higher_order(inputs, self.find_splits(inputs))
        if self.refinement is None:
            return sweep(self.open_tape(inputs), self.pullback)
        if inputs.replayer.diverts:
            return sweep_with_large_gradients(
                self.refinement, self.open_tape, self.pullback, inputs
            )
        return Refiner(self.refinement, self.open_tape(inputs)).sweep(self.pullback)

    def find_splits(self, inputs: TapeInputs) -> Splits:
        """The steps that a higher-order pass must refine. It cannot judge them as it goes."""
        if self.refinement is None:
            return {}
        is_twice = torch.is_grad_enabled()
        with torch.no_grad():
            refiner = Refiner(self.refinement, self.open_tape(inputs.for_trial()))
            splits = refiner.find_splits(seeks_kinks=is_twice)
            stationary = refiner.stationary_tensors() if is_twice else []
            if not stationary:
                return splits
            # A first derivative of zero says nothing of the second, but one nearby does.
            nearby = replace(
                self.refinement, open_step=partial(_nudged_step, self.refinement, stationary)
            )
            more = Refiner(nearby, self.open_tape(inputs.for_trial())).find_splits()
        merged = {n: sorted({*splits.get(n, ()), *more.get(n, ())}) for n in splits | more}
        self.refinement.stats.refined = len(merged)
        return merged

    def sweep_higher_order(self, inputs: TapeInputs, splits: Splits) -> Cotangents:
        tape = self.open_tape(inputs)
        if self.refinement is not None and splits:
            return differentiable_sweep(tape, Refiner(self.refinement, tape).split_steps(splits))
        if torch.is_grad_enabled():
            return differentiable_sweep(tape, {})
        return sweep(tape, self.pullback)


def _nudged_step(
    refinement: Refinement, tensors: State, tape: Tape, step_input: StepInput
) -> Substeps:
    substeps = refinement.open_step(tape, step_input, by_stages=False)
    substeps.nudge(tensors)
    return substeps


def is_higher_order(cotangents: Cotangents) -> bool:
    """Whether the pass runs under `create_graph`, or each cotangent stands for a batch of them."""
    return torch.is_grad_enabled() or any_batched(cotangents)


class Targets:
    """Which of the field's tensors get gradients. By default, all that it used."""

    required: tuple[Tensor, ...] = ()
    """Tensors that get a gradient of zeros if the field did not use them."""

    def select(self, recording: Recording) -> list[Tensor | None]:
        """`recording.tensors`, with None in place of those that get no gradient."""
        return list(recording.tensors)


@dataclass(frozen=True)
class BackwardPass:
    """All that a solve leaves in the caller's graph. It holds no result, and no step's graph."""

    recording: Recording
    store: Store
    sweep: Sweep
    sweep_wrappers: Sequence[SweepWrapper]
    stats: Stats

    @classmethod
    def of(cls, forward: ForwardPass, recording: Recording, sweep: Sweep) -> Self:
        return cls(recording, forward.store, sweep, forward.sweep_wrappers, forward.stats)

    def attach(self, forward: ForwardPass, targets: Targets) -> Solution:
        """The solution, as a function of the start, the field's tensors and the learned times."""
        return forward.assemble(self.join(forward.results, forward.start, targets))

    def gradients(
        self, checkpoints: Checkpoints, needs_grad: Sequence[bool], cotangents: Cotangents
    ) -> Cotangents:
        """The gradients of the start and of `recording.tensors`, given the results' cotangents."""
        gradients = self._replay(self.sweep, checkpoints, needs_grad, cotangents)
        assert gradients is not None
        return gradients

    @untraced
    def _replay(
        self,
        sweep: Sweep,
        checkpoints: Checkpoints,
        needs_grad: Sequence[bool],
        cotangents: Cotangents,
    ) -> Cotangents | None:
        """Run a sweep, with a field that is as it was in the forward pass."""
        # Under an outer `checkpoint` the first fetch recomputes, which must precede the replay.
        members = len(checkpoints[max(checkpoints)].z)
        history = checkpoints[0].z if torch.is_grad_enabled() else None
        kind = Replayer if self.recording.field.sharding is None else ShardedReplayer
        replayer = kind(self.recording, needs_grad[members:], history)
        for wrapper in reversed(self.sweep_wrappers):
            sweep = partial(wrapper, sweep)
        self.stats.refined = 0
        count_before = replayer.field.count
        try:
            with replayer.replaying():
                of_start = sweep(
                    TapeInputs(
                        cotangents, checkpoints, self.store.rewind, replayer, needs_grad[:members]
                    )
                )
        except Interrupted as cause:
            raise _explain(cause, self.stats) from None
        except RuntimeError as error:
            advise_in_backward(error, self.stats)
            raise
        finally:
            checkpoints.clear()  # a traceback would keep them alive
            self.stats.nfe_backward = replayer.field.count - count_before
        if of_start is None:
            return None
        return [*of_start[:members], *replayer.totals.take()]

    def join(
        self, values: State, start: State, targets: Targets, more_inputs: Sequence[Tensor] = ()
    ) -> State:
        """The values as results of the Function. `more_inputs` follow those of `gradients`."""
        used = set(map(id, self.recording.tensors))
        unused = [tensor for tensor in targets.required if id(tensor) not in used]
        inputs = [*start, *targets.select(self.recording), *more_inputs]
        results = list(_Solve.apply(self, values, unused, *unused, *inputs))
        # Ctrl-C reaches a sweep only on the main thread. Solves of other threads stay parallel.
        if results[0].is_cpu or not is_given_signals():
            return results
        return differentiated_by_caller(results)


def _explain(cause: Interrupted, stats: Stats) -> SolveError:
    whose = f" of sample {cause.samples[0]}" if cause.samples else ""
    message = f"The backward pass{whose} stopped: {cause.reason}. {cause.advice}"
    t = math.nan if cause.t is None else cause.t
    return cause.kind(message, t, cause.h, stats)


class _Solve(torch.autograd.Function):
    """One node for a whole solve, whose forward pass is over already.

    Its tensor inputs begin with those in `unused`, which get gradients of zeros.
    """

    OTHER_INPUTS = 3

    @staticmethod
    def forward(
        ctx: Any, backward_pass: BackwardPass, values: State, unused: State, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.backward_pass = backward_pass
        ctx.unused = unused
        ctx.save_for_backward(*backward_pass.store.lend())
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    @holding_signals
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        backward_pass, checkpoints = _unpack(ctx)
        needs_grad = ctx.needs_input_grad[_Solve.OTHER_INPUTS + len(ctx.unused) :]
        context = backward_pass.recording.context.copy()
        create_graph = torch.is_grad_enabled()
        # Under inference mode no replay would get a graph. Leaving it turns grad mode on.
        with torch.inference_mode(False), torch.set_grad_enabled(create_graph):
            given = list(map(_outside_inference, cotangents))
            gradients = context.run(backward_pass.gradients, checkpoints, needs_grad, given)
            of_unused = list(map(torch.zeros_like, ctx.unused))
        of_other_inputs = [None] * _Solve.OTHER_INPUTS
        return (*of_other_inputs, *of_unused, *gradients)


def _unpack(ctx: Any) -> tuple[BackwardPass, Checkpoints]:
    """Take the checkpoints from the Function, so that the sweep can free them step by step."""

    def saved() -> Sequence[Tensor]:
        tensors = ctx.saved_tensors
        release_saved_tensors(ctx)
        return tensors

    backward_pass: BackwardPass = ctx.backward_pass
    if backward_pass is None:
        saved()  # the graph is freed, so this raises PyTorch's usual error
    is_retained = graph_is_retained()
    if not is_retained:
        ctx.backward_pass = None
    return backward_pass, backward_pass.store.reclaim(saved, is_retained)


def _outside_inference(cotangent: Tensor | None) -> Tensor | None:
    if cotangent is not None and cotangent.is_inference():
        return cotangent.clone()
    return cotangent
