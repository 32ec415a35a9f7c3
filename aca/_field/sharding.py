"""A field that calls modules which `fully_shard` has sharded on their own.

Their weights exist only during a call, so no total can be returned for them. Each share of their
gradients goes to `.grad` instead, where FSDP collects it as soon as the block is done.

Each call also waits for the other ranks. So before a call, and before a pullback, the ranks tell
each other what they are about to do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aca._errors import OptionError, ReplayError
from aca._field.field import Field
from aca._field.reach import Captured
from aca._field.recorder import Recording
from aca._field.replayer import Cotangents, Replayer
from aca._field.side_effects import is_inside_a_pass
from aca._torch import fsdp
from aca._torch.graphs import place_of
from aca.solvers.algebra import State


class _Next(IntEnum):
    CALL = 1
    PULLBACK = 2
    END = 3
    QUESTION = 4


@contextmanager
def watching_for_shards(
    field: Field, will_replay: bool, refusal: str | None = None
) -> Iterator[None]:
    """The context of a forward pass. If the field calls a sharded module, it gets a `sharding`.

    `refusal` is what the user must change in that case, if anything.
    """
    sharding = Sharding(Captured(field.call).sharded_modules)
    if will_replay and is_inside_a_pass():
        # The inner backward pass could not tell whether the outer one wants `.grad` filled.
        refusal = 'A solve or a scan inside another one needs gradient="backprop", or a plain loop.'

    def on_first_call() -> None:
        if refusal is not None:
            raise OptionError(f"FSDP shards a module that func calls. {refusal}")
        field.sharding = sharding

    with sharding.in_lockstep(on_first_call):
        yield


class Sharding:
    """The sharded modules that a field can reach."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self.called: dict[nn.Module, None] = {}
        """Those that the field has called, in order."""
        self._leader: nn.Module | None = None
        """The first of those that has weights. Only its calls are announced, to spare waits."""
        self._mesh: Any = None

    def weights(self) -> list[Tensor]:
        gathered = (x for module in self.called for x in fsdp.gathered_weights(module))
        return [x for x in gathered if x.requires_grad]

    @contextmanager
    def in_lockstep(self, on_first_call: Callable[[], None] | None = None) -> Iterator[None]:
        """The context of one pass, in which all ranks must make the same calls."""

        def before_call(module: nn.Module, args: object) -> None:
            self.called[module] = None
            if self._leader is None and (mesh := fsdp.mesh_of(module)) is not None:
                self._leader = module
                self._mesh = mesh
                assert on_first_call is not None  # a replay calls what the forward pass did
                on_first_call()
            if module is self._leader:
                self.announce(_Next.CALL)

        with ExitStack() as hooks:
            for module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(before_call, prepend=True))
            yield
        if self._leader is not None:
            self.announce(_Next.END)

    def announce(self, action: _Next) -> None:
        highest, lowest = self.largest([action, -action])
        if highest != -lowest:
            raise OptionError(
                "FSDP shards a module that func calls, so all ranks must call func equally often, "
                "and they do not. Give them the same number of steps, the same outputs and the "
                "same options. With adaptive steps, pass process_group."
            )

    def least(self, count: int) -> int:
        """Among the ranks. One that does something else meanwhile raises, where it would hang."""
        self.announce(_Next.QUESTION)
        return -self.largest([-count])[0]

    def largest(self, values: list[int]) -> list[int]:
        """The largest of each value among the ranks."""
        message = torch.tensor(values, device=self._mesh.device_type)
        for group in self._mesh.get_all_groups():
            dist.all_reduce(message, dist.ReduceOp.MAX, group)
        return message.tolist()


class ShardedReplayer(Replayer):
    """Gives the sharded weights' shares to FSDP, which cannot give them back.

    So a share that is summed apart, or ignored, does not go to them.
    """

    def __init__(self, recording: Recording, wanted: Sequence[bool], history: State | None) -> None:
        super().__init__(recording, wanted, history)
        if history is not None or self._entangled:
            raise ReplayError(
                "FSDP shards a module that func calls. That cannot be combined with create_graph, "
                "or with a tensor that func uses and that was computed from another one which it "
                'uses. Pass such a tensor in args, or pass gradient="backprop".'
            )
        self._sharding: Sharding = recording.field.sharding
        weights = set(map(id, self._sharding.weights()))
        self._sharded = {i for i in self.wanted if id(self.targets[i]) in weights}
        self._diverted |= {place_of(self.targets[i]): i for i in self._sharded}
        self._fills_grad = fsdp.accumulates_into_all_leaves()
        self._receive = self._add_or_hand_over

    @property
    def diverts(self) -> bool:
        return True

    @contextmanager
    def replaying(self) -> Iterator[None]:
        with super().replaying(), self._sharding.in_lockstep(), ExitStack() as hooks:
            for module in self._sharding.called:
                hooks.enter_context(module.register_forward_hook(_after_call))
            yield
        del self._receive  # a bound method, and so a cycle that would hold the recording

    def pull(self, *args: Any, **kwargs: Any) -> Cotangents:
        self._sharding.announce(_Next.PULLBACK)
        pulled = super().pull(*args, **kwargs)
        for module in self._sharding.called:
            fsdp.end_inner_backward(module)
        return pulled

    def _add_or_hand_over(self, i: int, share: Tensor) -> None:
        if i not in self._sharded:
            self.totals.add(i, share)
        elif self._fills_grad and self.totals.open_share is None:
            weight = self.targets[i]
            if weight.grad is None:
                weight.grad = share.clone(memory_format=torch.contiguous_format)
            else:
                weight.grad.add_(share)


def _after_call(module: nn.Module, args: object, result: object) -> None:
    fsdp.reshard_after_call(module)
