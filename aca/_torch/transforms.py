"""The transforms that may enclose a call: those of `torch.func`, Dynamo and `torch.export`."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from aca._torch.autograd import saved_tensor_hooks_suspended
from aca._torch.support import needs

P = ParamSpec("P")
R = TypeVar("R")


@needs("torch.autograd.forward_ad._current_level", "torch._C._are_functorch_transforms_active")
def transforms_active() -> bool:
    """Whether a `torch.func` transform or forward-mode AD encloses the caller."""
    in_dual_level = torch.autograd.forward_ad._current_level >= 0
    return in_dual_level or torch._C._are_functorch_transforms_active()


@needs("torch.autograd.forward_ad._current_level")
def forward_mode_active() -> bool:
    """Whether `jvp` or a dual level encloses the caller."""
    return torch.autograd.forward_ad._current_level >= 0


@needs("torch._C._functorch.get_interpreter_stack", fallback=lambda: 0)
def derivative_levels() -> int:
    """How many transforms that differentiate enclose the caller: two under `hessian`."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return sum(level.key().name in ("Grad", "Jvp") for level in stack)


@needs("torch._C._functorch.get_interpreter_stack", fallback=transforms_active)
def vmap_active() -> bool:
    """Whether `vmap` encloses the caller, as it does under `jacfwd` too."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key().name == "Vmap" for level in stack)


@needs("torch._C._DisableFuncTorch", fallback=nullcontext)
def outside_transforms() -> AbstractContextManager[object]:
    """A context for making a constant, in which `vmap` does not object to random numbers."""
    return torch._C._DisableFuncTorch()


@needs("torch._C._functorch.is_functorch_wrapped_tensor", "torch._C._functorch.get_unwrapped")
def level_with_graph(tensor: Tensor) -> Tensor:
    """The tensor without those wrappers of `torch.func` that hide its `requires_grad`."""
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def has_graph(tensor: Tensor) -> bool:
    """`requires_grad` at any level of `torch.func`. The attribute tells only of the innermost."""
    return level_with_graph(tensor).requires_grad


@needs("torch._C._functorch.is_legacy_batchedtensor")
def is_batched(tensor: Tensor) -> bool:
    """Whether a cotangent stands for many, as under `is_grads_batched` or `vmap`."""
    return transforms_active() or torch._C._functorch.is_legacy_batchedtensor(tensor)


def has_derivative(tensor: Tensor) -> bool:
    """Whether it has a graph at any level, or a tangent at the innermost."""
    if has_graph(tensor):
        return True
    is_dual = forward_mode_active() and tensor.is_floating_point()
    return is_dual and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def is_differentiated(results: list[Tensor]) -> bool:
    """Whether a derivative of these results is being taken, or may be later."""
    return forward_mode_active() or any(map(has_graph, results))


def inner_vjp(function: Callable[..., Any], *inputs: Any) -> tuple[Any, ...]:
    """`torch.func.vjp`, also inside the caller's `checkpoint`, whose hooks it would refuse."""
    with saved_tensor_hooks_suspended():
        return torch.func.vjp(function, *inputs)


def inner_grad(function: Callable[[Any], Tensor], at: Any) -> Any:
    """The same for `torch.func.grad`."""
    with saved_tensor_hooks_suspended():
        return torch.func.grad(function)(at)


_WHY_UNTRACED = (
    "aca solves outside Dynamo. Leave out fullgraph=True and pass compile=True to the solve; "
    "or for torch.export, pass strict=False."
)


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the seconds it takes to import the compiler for it."""
    disabled: list[Callable[P, R]] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function, reason=_WHY_UNTRACED))
        return disabled[0](*args, **kwargs)

    return call


@needs("torch._C._dynamo.eval_frame.set_code_exec_strategy", fallback=untraced)
def untraced_for_free(function: Callable[P, R]) -> Callable[P, R]:
    """`untraced` without a wrapper, for a function that torch calls, and traced code does not."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP  # for its own frame, and for all that it calls
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class _EagerStance:
    """All threads share torch's stance. The first to come sets it, and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stance = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_EAGER_STANCE = _EagerStance()


def running_eagerly() -> AbstractContextManager[object]:
    """A context in which `torch.compile` does nothing. It does not import the compiler."""
    return _EAGER_STANCE if "torch._dynamo" in sys.modules else nullcontext()


def grad_mode(is_enabled: bool) -> AbstractContextManager[object]:
    """`torch.set_grad_enabled`, which under `torch.export` does nothing.

    Export cuts its graph at each change of the mode. A piece that has no result can be saved, but
    `torch.export.load` refuses it.
    """
    return nullcontext() if torch.compiler.is_exporting() else torch.set_grad_enabled(is_enabled)


def fsdp_may_be_active() -> bool:
    """FSDP is slow to import, so a program that has not imported it does not use it."""
    return "torch.distributed.fsdp" in sys.modules and torch.distributed.is_initialized()
