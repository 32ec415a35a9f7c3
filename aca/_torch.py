"""Every private torch API that the package uses, each with the reason. All are tested."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils import _python_dispatch

P = ParamSpec("P")
R = TypeVar("R")

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
"""The graph node of a leaf. Comparing types is several times faster than comparing names."""

TorchDispatchMode = _python_dispatch.TorchDispatchMode
"""Sees every operation, those of TorchScript and of a backward pass included."""

MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")
"""Where a module keeps what its attributes resolve to; `functional_call` swaps entries here."""

MODULE_FORWARD_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
"""Forward hooks can change a module's result, and there is no public way to list them."""


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often each tensor was written in place. Inference tensors do not count, and give 0."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def is_view(tensor: Tensor) -> bool:
    """Views cannot be detached in place."""
    return tensor._is_view()


def transforms_active() -> bool:
    """Whether a `torch.func` transform or forward-mode AD encloses the caller."""
    in_dual_level = torch.autograd.forward_ad._current_level >= 0
    return in_dual_level or torch._C._are_functorch_transforms_active()


def saved_tensor_hooks_active() -> bool:
    """Whether the caller is inside non-reentrant checkpointing, `save_on_cpu` or the like."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def parametrizations_cached() -> bool:
    """Whether the caller is inside `parametrize.cached()`."""
    return bool(torch.nn.utils.parametrize._cache_enabled)


def has_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` was called on it."""
    return bool(tensor._backward_hooks)


def graph_is_retained() -> bool:
    """Whether the running backward pass has `retain_graph`; a Function is not told."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def release_saved_tensors(ctx: Any) -> None:
    """Unpin what `ctx` saved, unless the graph is retained. The engine does it only afterwards."""
    ctx.maybe_clear_saved_tensors()


def pull_back(
    results: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor], retain: bool
) -> Sequence[Tensor | None]:
    """`autograd.grad` with `allow_unused`. Its argument checks take 8% of a small step's time."""
    tensors = (*results, *inputs)
    if torch.overrides.has_torch_function(tensors):
        return torch.autograd.grad(results, inputs, cotangents, retain, allow_unused=True)
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(
        tuple(results), tuple(cotangents), retain, False, tuple(inputs), True, False
    )


def next_node_number() -> int:
    """Nodes are numbered as they are made, which tells an evaluation's own from older ones."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def result_types(node: Any) -> list[tuple[torch.dtype, Sequence[int]]]:
    """The dtypes and shapes that the node's operation produced; the values may be long gone."""
    return [(m.dtype, m.shape) for m in node._input_metadata if not m.is_nested_tensor]


def saved_by(node: Any) -> list[Tensor]:
    """The tensors that a node keeps for its backward. Saved-tensor hooks would break `jacrev`."""
    names = [name for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]
    values = list(getattr(node, "__dict__", {}).values())
    for name in names:
        try:
            values.append(getattr(node, name))
        except RuntimeError:  # freed by a backward pass inside the field
            continue
    groups = (value if isinstance(value, tuple | list) else [value] for value in values)
    return [item for group in groups for item in group if isinstance(item, Tensor)]


@contextmanager
def hooks_muted(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Keep `register_hook` hooks from firing; `autograd.grad` would run them on each part."""
    tables: list[Any] = [leaf._backward_hooks for leaf in leaves if has_hooks(leaf)]
    contents = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, contents, strict=True):
            table.update(hooks)


def script_attribute_names(module: Any) -> list[str]:
    """A TorchScript module keeps its attributes in C++, out of `vars` and `dir`."""
    names = list(module._concrete_type.get_attributes())
    return [name for name in names if module._c.hasattr(name)]


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the seconds it takes to import the compiler for it."""
    disabled: list[Callable[P, R]] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call


# The compiler is imported only when it is used: that takes seconds.


def materialized(matrix: Tensor) -> Tensor:
    """Makes Inductor store the matrix row by row. It is free to ignore `contiguous`."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(matrix, (matrix.shape[1], 1))


def trace_graph(
    function: Callable[..., list[Tensor]],
    inputs: list[Tensor],
    rewrites: Mapping[Any, Callable[..., Any]],
) -> torch.fx.GraphModule:
    """The operations that `function` dispatches, its calls of autograd included."""
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental.proxy_tensor import make_fx

    # A field that is itself compiled runs eagerly here, so tracing through it is safe.
    with dynamo_config.patch(error_on_nested_fx_trace=False):
        graph = make_fx(function, decomposition_table=rewrites)(*inputs)
    for node in graph.graph.nodes:
        node.meta.clear()  # each holds a fake tensor of its own mode, which Inductor refuses
    return graph


def compile_graph(
    graph: torch.fx.GraphModule, inputs: list[Tensor], least_parallel_size: int
) -> Callable[[list[Tensor]], list[Tensor]]:
    """Inductor's own result, without the guards and wrappers that cost as much as a small step.

    The graph must not write into its inputs or return views of them.
    """
    from torch._functorch import config as autograd_config
    from torch._functorch.compile_utils import fx_graph_cse
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    compiled: list[Any] = []
    has_constants = any(node.op == "get_attr" for node in graph.graph.nodes)

    def keep(functional: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        functional.graph = fx_graph_cse(functional.graph)  # each stage repeats the weights' views
        compiled.append(compile_fx_inner(functional, *args, **kwargs))
        return compiled[-1]

    settings = {
        "size_asserts": False,
        "cpp.min_chunk_size": least_parallel_size,
        "triton.cudagraphs": False,
    }
    # Inductor's cache on disk works only under a shape environment, though no shape here varies.
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(tensor) for tensor in inputs]
    context = torch._guards.tracing(torch._guards.TracingContext(mode))
    with context, torch.no_grad(), autograd_config.patch(enable_autograd_cache=False):
        wrapped: Any = compile_fx(graph, fakes, inner_compile=keep, config_patches=settings)
    if has_constants:  # they have become inputs, which only the wrappers supply
        return torch.no_grad()(lambda tensors: wrapped(*tensors))
    return compiled[0].current_callable
