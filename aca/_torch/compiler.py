"""The private APIs of torch's tracer and compiler.

Importing them takes seconds, so each is looked up only when a graph is built. If one is missing,
the graph cache reports the error as a warning, and the solve runs eagerly.
"""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from aca._torch.support import lookup
from aca.solvers.transfer import tracing

P = ParamSpec("P")
R = TypeVar("R")


_WHY_UNTRACED = (
    "aca solves outside Dynamo. Leave out fullgraph=True and pass compile=True to the solve; "
    "or for torch.export, pass strict=False."
)


_TRIVIAL_KERNEL = """#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(float* x) { at::vec::Vectorized<float>(0).store(x); }"""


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


def depends_on_traced_input(tensor: Tensor) -> bool:
    """Under `torch.jit.trace`, whether the tensor's values were computed from an input."""
    nodes, seen = [lookup("torch._C._get_value_trace")(tensor).node()], set()
    for node in nodes:  # the loop appends to this list
        if node.kind() == "prim::Param":
            return True
        is_cast = node.kind() == "aten::type_as"  # its second operand gives only a dtype
        for value in list(node.inputs())[: 1 if is_cast else None]:
            if value.unique() not in seen and node.kind() != "prim::TracedAttr":
                seen.add(value.unique())
                nodes.append(value.node())
    return False


def while_loop(
    goes_on: Callable[..., Tensor],
    body: Callable[..., tuple[Tensor, ...]],
    carried: Sequence[Tensor],
    captured: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """The operator behind `torch.while_loop`. Both functions take `carried`, and then `captured`.

    The public function finds the captured tensors with Dynamo, which cannot follow most fields.
    """
    operator = lookup("torch._higher_order_ops.while_loop:while_loop_op")
    return operator(goes_on, body, tuple(carried), tuple(captured))


def materialized(tensor: Tensor) -> Tensor:
    """Makes Inductor store the tensor row by row. It is free to ignore `contiguous`."""
    force_stride_order = lookup("torch._inductor.inductor_prims.force_stride_order")
    return force_stride_order(
        tensor, [math.prod(tensor.shape[i + 1 :]) for i in range(tensor.dim())]
    )


def trace_graph(
    function: Callable[..., list[Tensor]],
    inputs: list[Tensor],
    rewrites: Mapping[Any, Callable[..., Any]],
) -> torch.fx.GraphModule:
    """The operations that `function` dispatches, its calls of autograd included."""
    make_fx = lookup("torch.fx.experimental.proxy_tensor.make_fx")
    # A field that is itself compiled runs eagerly here, so tracing through it is safe.
    with lookup("torch._dynamo.config.patch")(error_on_nested_fx_trace=False), tracing():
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
    patch_autograd_config = lookup("torch._functorch.config.patch")
    fx_graph_cse = lookup("torch._functorch.compile_utils.fx_graph_cse")
    compile_fx = lookup("torch._inductor.compile_fx.compile_fx")
    compile_fx_inner = lookup("torch._inductor.compile_fx.compile_fx_inner")
    FakeTensorMode = lookup("torch._subclasses.FakeTensorMode")
    ShapeEnv = lookup("torch.fx.experimental.symbolic_shapes.ShapeEnv")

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
    context = lookup("torch._guards.tracing")(lookup("torch._guards.TracingContext")(mode))
    with (
        _preparing_cpp() if inputs[0].is_cpu else nullcontext(),
        context,
        torch.no_grad(),
        patch_autograd_config(enable_autograd_cache=False),
    ):
        wrapped: Any = compile_fx(graph, fakes, inner_compile=keep, config_patches=settings)
    if has_constants:  # they have become inputs, which only the wrappers supply
        return torch.no_grad()(lambda tensors: wrapped(*tensors))
    return lookup("current_callable", compiled[0])


@contextmanager
def _preparing_cpp() -> Iterator[None]:
    """Meanwhile, build a trivial kernel in another thread.

    Before its first kernel on a machine, Inductor precompiles a header. That takes as long as
    generating a graph's code, and this lets the two overlap.
    """
    kernels = lookup("torch._inductor.codecache.CppPythonBindingsCodeCache")
    lookup("torch.utils.cpp_extension:include_paths")  # so that the threads do not both import it
    # Two threads that probe the CPU at once garble the compiler's flags, and so the cache's keys.
    lookup("torch._inductor.cpu_vec_isa.pick_vec_isa")()

    def build() -> None:
        with suppress(Exception):  # the graph's own kernels will meet the same trouble, and say so
            kernels.load_pybinding(["float*"], _TRIVIAL_KERNEL)

    thread = threading.Thread(target=build, daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join()
