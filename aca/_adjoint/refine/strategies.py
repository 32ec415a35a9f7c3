"""How the gradients of a step that fails its check are kept out of the totals.

The `Refiner` sums each step's share apart until the step has passed, which takes a second copy of
the gradients. Where that copy is large, `_Hopeful` adds in place, and the sweep begins again if a
step fails after all. FSDP holds no share apart and gives none back, so `_CheckingFirst` pulls back
each step twice: once to check it, and once for its gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress

from aca._adjoint.refine.refiner import Refinement, Refiner, Rejected, T
from aca._adjoint.sweep import Measuring, Pullback
from aca._adjoint.tape import OpenTape, StepInput, Tape, TapeInputs
from aca._field.replayer import Cotangents, Share
from aca._field.sharding import ShardedReplayer


def sweep_with_large_gradients(
    refinement: Refinement, open_tape: OpenTape, pullback: Pullback, inputs: TapeInputs
) -> Cotangents:
    """`sweep`, with each step checked, and refined if it fails."""
    if isinstance(inputs.replayer, ShardedReplayer):
        return _CheckingFirst(refinement, open_tape(inputs)).sweep(pullback)
    if _adds_in_place(refinement, inputs):
        with suppress(_StepFailed):
            spare = inputs._replace(checkpoints=inputs.checkpoints.copy())
            return _Hopeful(refinement, open_tape(spare)).sweep(pullback)
        del spare
        inputs.replayer.totals.clear()
    return Refiner(refinement, open_tape(inputs)).sweep(pullback)


def _adds_in_place(refinement: Refinement, inputs: TapeInputs) -> bool:
    """Beginning again needs the checkpoints, so those must be smaller than the second copy."""
    if refinement.control.consensus is not None:  # the ranks could decide differently
        return False
    return inputs.replayer.gradient_bytes > refinement.stats.checkpoint_bytes


class _StepFailed(Exception):
    pass


class _Hopeful(Refiner):
    def _pull_step(
        self,
        pullback: Pullback,
        tape: Tape,
        step_input: StepInput,
        cotangent: Cotangents,
        _: Measuring | None,
    ) -> Cotangents:
        verdict = self._pull_whole(pullback, step_input, cotangent, nullcontext())
        if isinstance(verdict, Rejected):
            raise _StepFailed
        return verdict.cotangent


class _CheckingFirst(Refiner):
    def _add(self, share: Share, pulled: T, again: Callable[[], T]) -> T:
        share.parts.clear()
        return again()
