"""The private APIs of torch's tensors, modules and autograd."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, disable_saved_tensors_hooks, get_gradient_edge

from aca._torch.support import IS_TESTED, lookup, needs, private_class

with torch.inference_mode(False):
    _leaf = torch.zeros((), device="cpu", requires_grad=True)
    AccumulateGrad: Any = type(get_gradient_edge(_leaf).node)
    """The graph node of a leaf. Comparing types is several times faster than comparing names."""

TorchDispatchMode: Any = private_class("torch.utils._python_dispatch.TorchDispatchMode")
"""Sees every operation, those of TorchScript and of a backward pass included."""

Operator = torch._ops.OpOverload
"""What a dispatch mode is given, unless that is a higher-order operator, which has no `tags`."""


def is_operator(function: object) -> bool:
    """Whether it is from `torch.ops`. Torch has no public type for those."""
    return isinstance(function, Operator | torch._ops.OpOverloadPacket)


def is_torchs_own(op: Operator) -> bool:
    """False for an extension's. An operator without its overload has no `namespace` to ask."""
    return op.__module__ in ("torch._ops.aten", "torch._ops.prim")


StorageWeakRef: Any = private_class("torch.multiprocessing.reductions.StorageWeakRef")
"""Tells when a tensor's memory is freed, without keeping that memory alive. Undocumented."""

MODULE_BUFFERS = "_buffers"
"""A module's own buffers. Reading this dict is several times faster than `Module.buffers`."""

MODULE_PARAMETERS = "_parameters"

MODULE_CONTENTS = (MODULE_PARAMETERS, MODULE_BUFFERS, "_modules")
"""Where a module keeps what its attributes resolve to; `functional_call` swaps entries here."""

MODULE_HOOKS = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
"""Hooks can change a module's result or its gradient, and there is no public way to list them."""

MODULE_HOOK_FLAGS = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
"""Which of those hooks take keywords. A flag whose hook is gone does no harm."""

_version_of = attrgetter("_version")


def global_module_hooks() -> list[dict[int, object]]:
    """The tables of the hooks that apply to every module."""
    namespace = vars(torch.nn.modules.module)
    names = (*MODULE_HOOKS, *MODULE_HOOK_FLAGS)
    return [namespace[f"_global{name}"] for name in names if f"_global{name}" in namespace]


@needs(*MODULE_CONTENTS, *MODULE_HOOKS, *MODULE_HOOK_FLAGS, owner=torch.nn.Module())
def module_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """`vars(module)`, which is sure to have the keys that the `MODULE_` constants name."""
    return vars(module)


@needs("torch.Tensor._version")
def versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often each tensor was written in place. Inference tensors do not count, and give 0."""
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


@needs("torch.Tensor._base")
def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this is a view of. Views cannot be detached in place."""
    return tensor._base


@needs("torch.Tensor._backward_hooks")
def remove_hooks(leaf: Tensor) -> None:
    """Undo every `register_hook`, without the handles."""
    if leaf._backward_hooks:
        leaf._backward_hooks.clear()


@needs("torch.multiprocessing.reductions.StorageWeakRef.cdata")
def storage_id(storage: torch.UntypedStorage) -> int:
    """An identity for a storage. `data_ptr` is 0 for every empty or meta storage."""
    return StorageWeakRef(storage).cdata


@needs("torch._C._storage_Use_Count", "torch._C._has_storage", fallback=lambda tensor: False)
def owns_memory(tensor: Tensor) -> bool:
    """Whether no other tensor shares this one's memory, so that writing into it is safe.

    Autograd takes over a gradient by the same test, where it would otherwise copy it.
    """
    if (
        type(tensor) is not Tensor
        or tensor.layout != torch.strided
        or not torch._C._has_storage(tensor)
    ):
        return False
    storage = tensor.untyped_storage()
    is_whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
    return is_whole and torch._C._storage_Use_Count(storage._cdata) == 2  # this `storage` is one


@needs("torch._C.DisableTorchFunction", fallback=nullcontext)
def unwatched() -> AbstractContextManager[object]:
    """A context in which no `TorchFunctionMode` is called, as one is even for reading a shape."""
    return torch._C.DisableTorchFunction()


@needs("torch._C._DisableTorchDispatch")
@contextmanager
def unrecorded() -> Iterator[None]:
    """Like `unwatched`, but hidden from dispatch modes too, and so from every tracer."""
    with unwatched(), torch._C._DisableTorchDispatch():
        yield


class ConvertingModule(torch.nn.Module):
    """A module with a say in how `to` converts its tensors. There is no public hook for that."""

    def convert_tensor(self, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        return convert(tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(partial(self.convert_tensor, convert=fn), recurse)


def _cannot_disable_hooks() -> bool:
    """Torch refuses to disable saved-tensor hooks while some are active."""
    try:
        with disable_saved_tensors_hooks("saved-tensor hooks are active"):
            return False
    except RuntimeError:
        return True


@needs("torch._C._autograd._top_saved_tensors_default_hooks", fallback=_cannot_disable_hooks)
def saved_tensor_hooks_active() -> bool:
    """Whether the caller is inside non-reentrant checkpointing, `save_on_cpu` or the like."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


@needs(
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._autograd._pop_saved_tensors_default_hooks",
    "torch._C._autograd._push_saved_tensors_default_hooks",
)
@contextmanager
def saved_tensor_hooks_suspended() -> Iterator[None]:
    """Save tensors as if this thread had no hooks. The public API can only add other hooks."""
    autograd = torch._C._autograd
    suspended = []
    try:
        while (hooks := autograd._top_saved_tensors_default_hooks(False)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            suspended.append(hooks)
        yield
    finally:
        for hooks in reversed(suspended):
            autograd._push_saved_tensors_default_hooks(*hooks)


@needs("torch.nn.utils.parametrize._cache_enabled")
def parametrizations_cached() -> bool:
    """Whether the caller is inside `parametrize.cached()`."""
    return bool(torch.nn.utils.parametrize._cache_enabled)


@needs("torch.nn.utils.parametrize._cache")
def parametrization_cache() -> object:
    """The cache of the `parametrize.cached()` around the caller, or None. It outlives its block."""
    return torch.nn.utils.parametrize._cache if parametrizations_cached() else None


@needs("torch.nn.utils.parametrize._cache")
@contextmanager
def parametrizations_from(cache: object) -> Iterator[None]:
    """Go on with the cache of a `parametrize.cached()` that has ended."""
    parametrize: Any = torch.nn.utils.parametrize
    if cache is None or cache is parametrize._cache:
        yield
        return
    with parametrize.cached():
        present = parametrize._cache
        parametrize._cache = cache
        try:
            yield
        finally:
            parametrize._cache = present


@needs("torch.Tensor._backward_hooks")
def has_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` was called on the tensor."""
    return bool(tensor._backward_hooks)


@needs("torch._C._autograd._get_current_graph_task_keep_graph", fallback=lambda: True)
def graph_is_retained() -> bool:
    """Whether the running backward pass has `retain_graph`; a Function is not told.

    Assuming that it has is safe: memory is then freed later.
    """
    return torch._C._autograd._get_current_graph_task_keep_graph()


@needs("torch._C._current_graph_task_id")
def backward_pass_id() -> int:
    """A number that tells the running backward pass from every other."""
    return torch._C._current_graph_task_id()


@needs(
    "torch.autograd.function.BackwardCFunction.maybe_clear_saved_tensors", fallback=lambda ctx: None
)
def release_saved_tensors(ctx: Any) -> None:
    """Unpin what `ctx` saved, unless the graph is retained. The engine does it only afterwards."""
    ctx.maybe_clear_saved_tensors()


def differentiated_by_caller(results: list[Tensor]) -> list[Tensor]:
    """The same values. The node that made them is run by the thread that calls `backward`.

    The engine runs an accelerator's nodes on a thread of its own, while the caller waits in C++,
    where Python handles no signal.
    """
    return list(_HandOver.apply(*results))


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in results)  # a view could not be written in place

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # Undocumented: the engine reads this flag when it queues the next node, and then puts it
        # back. It synchronises that node's stream as it would on the device's thread.
        torch.autograd.set_multithreading_enabled(False)
        return cotangents


def _public_pull_back(
    results: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor], retain: bool
) -> Sequence[Tensor | None]:
    return torch.autograd.grad(results, inputs, cotangents, retain, allow_unused=True)


@needs("torch.autograd.Variable._execution_engine.run_backward", fallback=_public_pull_back)
def pull_back(
    results: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor], retain: bool
) -> Sequence[Tensor | None]:
    """`autograd.grad` with `allow_unused`. Its argument checks take 8% of a small step's time.

    The engine takes its arguments by position, so it is called only on tested versions of torch.
    """
    if not IS_TESTED or torch.overrides.has_torch_function((*results, *inputs)):
        return _public_pull_back(results, cotangents, inputs, retain)
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(
        tuple(results), tuple(cotangents), retain, False, tuple(inputs), True, False
    )


@needs("torch._C._autograd._get_sequence_nr")
def next_node_number() -> int:
    """Nodes are numbered as they are made, which tells an evaluation's own from older ones."""
    return torch._C._autograd._get_sequence_nr()


@needs("_sequence_nr", owner=AccumulateGrad)
def node_number(node: Node) -> int:
    return node._sequence_nr()


@needs("_input_metadata", owner=AccumulateGrad)
def result_types(nodes: Iterable[Node]) -> list[tuple[torch.dtype, Sequence[int]]]:
    """The dtypes and shapes that the nodes' operations produced; the values may be long gone."""
    results = chain.from_iterable(map(attrgetter("_input_metadata"), nodes))
    return [(x.dtype, x.shape) for x in results if not x.is_nested_tensor]


@needs("_input_metadata", owner=AccumulateGrad)
def call_node(node: Any, cotangents: dict[int, Tensor]) -> list[tuple[tuple[Any, int], Tensor]]:
    """What one of torch's own nodes passes along each edge, given its results' cotangents by index.

    As the engine does, this undoes broadcasting and type promotion.
    """
    shares = node(*map(cotangents.get, range(len(node._input_metadata))))
    shares = shares if isinstance(shares, tuple) else (shares,)
    passed = []
    for (earlier, index), share in zip(node.next_functions, shares, strict=True):
        if earlier is not None and share is not None:
            like = earlier._input_metadata[index]
            passed.append(((earlier, index), share.sum_to_size(like.shape).to(like.dtype)))
    return passed


def has_node_hooks(node: Node) -> bool:
    """Whether Python has put a hook on the node. Only a hook's handle leads to the others."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *gradients: None) as handle:
            if len(lookup("hooks_dict_ref", handle)()) > 1:
                return True
    return False


class _Muted:
    """A tensor's hook that does nothing in some threads."""

    lock = threading.Lock()

    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        self.hook = hook
        self.threads: list[int] = []

    def __call__(self, gradient: Tensor) -> Tensor | None:
        return None if threading.get_ident() in self.threads else self.hook(gradient)


@needs("torch.Tensor._backward_hooks")
@contextmanager
def hooks_muted(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Keep `register_hook` hooks from firing in this thread; `autograd.grad` would run them."""
    tables = list(filter(None, map(attrgetter("_backward_hooks"), leaves)))
    muted = []
    me = threading.get_ident()
    with _Muted.lock:
        for table in tables:
            for key, hook in list(table.items()):
                if not isinstance(hook, _Muted):
                    hook = _Muted(hook)
                    table[key] = hook
                hook.threads.append(me)
                muted.append((table, key, hook))
    try:
        yield
    finally:
        with _Muted.lock:
            for table, key, hook in muted:
                hook.threads.remove(me)
                if not hook.threads and key in table:
                    table[key] = hook.hook


class LightDispatchMode(TorchDispatchMode):
    """A mode that lets every operator through, and does without the compiler.

    With `sees_compiled`, code under `torch.compile` runs eagerly, and so is seen too.
    """

    supports_higher_order_operators = True

    def __init__(self, sees_compiled: bool = True) -> None:
        super().__init__()
        self._sees_compiled = sees_compiled

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import the compiler, which takes seconds

    def ignore_compile_internals(self) -> bool:
        return not self._sees_compiled


def script_attribute_names(module: torch.jit.ScriptModule) -> list[str]:
    """A TorchScript module keeps its attributes in C++, out of `vars` and `dir`."""
    names = lookup("_concrete_type.get_attributes", module)()
    return list(filter(lookup("_c.hasattr", module), names))


def is_undifferentiable_node(node: Node) -> bool:
    """Whether the node only raises, as those that `once_differentiable` makes do."""
    return type(node).__name__ in ("Error", "NotImplemented") or node.name().endswith(
        ("::Error", "::NotImplemented")
    )


@needs("torch._C._is_fwd_grad_enabled", fallback=lambda: not torch.is_grad_enabled())
def inside_custom_function() -> bool:
    """Whether a Function's `forward` is running. Unlike `no_grad`, it turns forward mode off."""
    return not torch._C._is_fwd_grad_enabled()


def is_reentrant_checkpoint(node: Node) -> bool:
    """Its backward runs a pass of its own, and refuses to do that under `autograd.grad`."""
    return type(node).__name__ == "CheckpointFunctionBackward"


def is_sharded_by_fsdp(leaves: Iterable[Tensor], nodes: Iterable[Node]) -> bool:
    """Whether a graph holds FSDP1's flat parameter, or the node that FSDP2 adds to its inputs."""
    names = {type(item).__name__ for item in (*leaves, *nodes)}
    return not names.isdisjoint(("FlatParameter", "RegisterPostBackwardFunctionBackward"))
