"""What a field's first call shows: whether it reads `t` or may jump, and how coarsely it rounds."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._field.jump_signs import JumpSigns, is_inexact
from aca._field.state import flatten
from aca._field.watchers import Descendants, FunctionWatcher, TorchCall
from aca.solvers.algebra import State, is_autocast
from aca.solvers.stepper import Invoke


class FieldTraits(NamedTuple):
    reads_time: bool = True
    eps: float = 0.0
    """The precision of the coarsest dtype that the field computes in."""
    has_layers: bool = False
    """Whether it calls a layer of a network."""
    may_jump: bool = False
    """Whether it compares or rounds anything, or reads a signal."""
    may_hide_jump: bool = False
    """Whether it shows any of the `JumpSigns`."""
    runs_compiled: bool = False
    """Whether it calls code under `torch.compile`, whose operations went unwatched."""
    reads_into_python: bool = False
    """Whether it reads any tensor into Python. A later call may then take another branch."""
    cuts_time: bool = False
    """Whether a value of `t` loses its graph in another way, or passes through unwatched code."""
    needs_plain_time: bool = False
    """Whether it hands `t` to NumPy, which refuses a tensor that requires grad."""
    has_clock: bool | None = None
    """Whether an element of the state has a constant slope. None until that has been asked."""

    @property
    def hides_time(self) -> bool:
        """Whether autograd's derivative of the field by `t` may be wrong."""
        return self.reads_time and (self.reads_into_python or self.cuts_time)


def watch_call(invoke: Invoke, t: Tensor, z: State) -> tuple[State, FieldTraits]:
    watch = _FirstCall(t, z)
    with FunctionWatcher(watch, sees_compiled=False) as watcher:
        slope = invoke(t, z)
    # TorchScript and compiled code hide their operations. Assume the worst of those.
    watch.unread.difference_update(map(id, slope))  # a member may be another's slope, as it is
    is_hidden = watch.unread.issuperset(map(id, z))
    if is_hidden and is_autocast(z[0]) and z[0].dtype == torch.float32:
        watch.dtypes.add(torch.get_autocast_dtype(z[0].device.type))
    reads_time = is_hidden or watcher.missed_calls or id(t) not in watch.unread
    eps = coarsest_eps([*watch.dtypes, *(x.dtype for x in z)])
    return slope, FieldTraits(
        reads_time,
        max(eps, tf32_eps(watch.single_operations, z[0].device)),
        is_hidden or watch.has_layers,
        watch.may_jump,
        may_hide_jump=watch.jump_signs.are_shown,
        runs_compiled=watcher.missed_calls,
        reads_into_python=watch.reads_into_python or watcher.missed_calls,
        cuts_time=watch.cuts_time or is_hidden,
        needs_plain_time=watch.needs_plain_time,
    )


def coarsest_eps(dtypes: Iterable[torch.dtype | None]) -> float:
    """The precision of the coarsest inexact dtype among these, or 0 if there is none."""
    eps = 0.0
    for dtype in dtypes:
        if dtype is not None and (dtype.is_floating_point or dtype.is_complex):
            eps = max(eps, torch.finfo(dtype).eps)
    return eps


def tf32_eps(operations: Iterable[str], device: torch.device) -> float:
    """TF32's precision if any of these float32 operations or graph nodes may use it, or else 0."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 0.0
    cudnn: Any = torch.backends.cudnn
    kernels = {r"mm(\b|back)|matmul|linear|einsum|attention|compiled": torch.backends.cuda.matmul}
    if cudnn.enabled:
        kernels |= {"conv|compiled": cudnn.conv, "rnn|lstm|gru": cudnn.rnn}
    names = " ".join(operations).lower()
    may_round = any(x.fp32_precision == "tf32" and re.search(k, names) for k, x in kernels.items())
    return 2.0**-10 if may_round and torch.cuda.get_device_capability(device) >= (8, 0) else 0.0


class _FirstCall:
    """Notes which inputs no operation has read, the results' dtypes, and what becomes of `t`."""

    def __init__(self, t: Tensor, z: State) -> None:
        self.unread = set(map(id, [t, *z]))
        self.dtypes: set[torch.dtype] = set()
        self.has_layers = False
        self.may_jump = False
        self.single_operations: set[str] = set()
        """The names of those that gave float32."""
        self.reads_into_python = False
        self.cuts_time = False
        self.needs_plain_time = False
        self.jump_signs = JumpSigns(z)
        self._had_grad = torch.is_grad_enabled()
        self._from_time = Descendants([t])

    def __call__(self, call: TorchCall) -> object:
        facts = call.facts
        is_from_time = self._from_time.has_any(call.operands)
        is_ungraded = self._had_grad and not torch.is_grad_enabled()
        if is_from_time:
            self._before_use_of_time(call, is_ungraded)
        result = call.run()
        self.unread.difference_update(map(id, call.operands))
        self.may_jump |= call.may_jump
        self.has_layers |= facts.is_layer
        self.reads_into_python |= call.reads_into_python and not facts.prints
        made = flatten(result)
        if made and isinstance(made[0], Tensor):
            self.dtypes.add(made[0].dtype)
            if made[0].dtype == torch.float32:
                self.single_operations.add(facts.name)
        if facts.is_in_place:
            made = [*made, *call.operands[:1]]
        if is_from_time:
            self._from_time.add(filter(is_inexact, made))
        self.jump_signs.note(call, made, can_be_located=not is_ungraded)
        return result

    def _before_use_of_time(self, call: TorchCall, is_ungraded: bool) -> None:
        facts = call.facts
        if not self._from_time.has_any(call.value_operands):
            return
        self.may_jump |= facts.makes_index
        self.cuts_time |= facts.detaches or facts.is_constructor or is_ungraded
        if facts.reads_into_numpy:
            self.needs_plain_time = True
            call.args = (call.args[0].detach(), *call.args[1:])
