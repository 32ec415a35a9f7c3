"""The private APIs of torch's tracer and compiler.

Importing them takes seconds, so each is looked up only when a graph is built. If one is missing,
the graph cache reports the error as a warning, and the solve runs eagerly.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from aca._torch.autograd import Operator, base_of
from aca._torch.support import lookup
from aca.solvers.transfer import tracing

R = TypeVar("R")


_EXPORT_FLAGS = ("_is_exporting_flag", "_is_compiling_flag")

_TRIVIAL_KERNEL = """#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(float* x) { at::vec::Vectorized<float>(0).store(x); }"""


def depends_on_traced_input(tensor: Tensor) -> bool:
    """Under `torch.jit.trace`, whether the tensor's values were computed from an input."""
    nodes = [lookup("torch._C._get_value_trace")(tensor).node()]
    seen = set()
    for node in nodes:  # the loop appends to this list
        if node.kind() == "prim::Param":
            return True
        is_cast = node.kind() == "aten::type_as"  # its second operand gives only a dtype
        for value in list(node.inputs())[: 1 if is_cast else None]:
            if value.unique() not in seen and node.kind() != "prim::TracedAttr":
                seen.add(value.unique())
                nodes.append(value.node())
    return False


def outside_export(function: Callable[[], R]) -> R:
    """Call the function on real tensors, in the middle of `torch.export`. Nothing is traced.

    The tracer's modes belong to its thread, so another thread is free of them. The two flags that
    announce an export belong to the process.
    """
    flags = {name: lookup(name, torch.compiler) for name in _EXPORT_FLAGS}
    try:
        vars(torch.compiler).update(dict.fromkeys(flags, False))
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function).result()
    finally:
        vars(torch.compiler).update(flags)


def example_number(number: torch.SymInt | torch.SymFloat | float) -> Any:
    """The value of a dynamic size in export's example. `int` would make the size static."""
    return number if isinstance(number, int | float) else lookup("node.hint", number)


def example_tensor(tensor: Tensor) -> Tensor | None:
    """The real tensor behind a parameter, a buffer, a constant or an input of an export.

    None for a tensor that the traced code has computed, unless it is a view of one of those.
    """
    if not isinstance(tensor, lookup("torch._subclasses.FakeTensor")):
        return tensor
    converter = lookup("fake_mode.fake_tensor_converter.meta_converter", tensor)
    fakes = lookup("tensor_memo", converter)
    for real, key in list(lookup("describer.lookup_tensor", converter).items()):
        if fakes.get(key) is tensor:
            return example_tensor(real)
    base = base_of(tensor)
    real = None if base is None else example_tensor(base)
    if real is None or real.dtype != tensor.dtype:
        return None
    shape = list(map(example_number, tensor.shape))
    strides = list(map(example_number, tensor.stride()))
    return real.as_strided(shape, strides, example_number(tensor.storage_offset()))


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
    rewrites: Mapping[Operator, Callable[..., object]],
) -> torch.fx.GraphModule:
    """The operations that `function` dispatches, its calls of autograd included."""
    make_fx = lookup("torch.fx.experimental.proxy_tensor.make_fx")
    # The tracer makes a fake tensor for each node. Unless it finds a mode for them, it makes one
    # for each too, which is half of its time.
    mode = lookup("torch._subclasses.FakeTensorMode")()
    # A field that is itself compiled runs eagerly here, so tracing through it is safe.
    allows_nesting = lookup("torch._dynamo.config.patch")(error_on_nested_fx_trace=False)
    with _faking_in(mode), allows_nesting, tracing():
        graph = make_fx(function, decomposition_table=rewrites)(*inputs)
    for node in graph.graph.nodes:
        node.meta.clear()  # each holds a fake tensor of that mode, which Inductor refuses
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

    compiled: list[object] = []
    has_constants = any(node.op == "get_attr" for node in graph.graph.nodes)

    def compile_and_note(
        functional: torch.fx.GraphModule, *args: object, **kwargs: object
    ) -> object:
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
    with (
        _preparing_cpp() if inputs[0].is_cpu else nullcontext(),
        _faking_in(mode),
        torch.no_grad(),
        patch_autograd_config(enable_autograd_cache=False),
    ):
        wrapped = compile_fx(graph, fakes, inner_compile=compile_and_note, config_patches=settings)
    if has_constants:  # they have become inputs, which only the wrappers supply
        return torch.no_grad()(lambda tensors: wrapped(*tensors))
    return lookup("current_callable", compiled[0])


def _faking_in(fake_mode: object) -> AbstractContextManager[object]:
    """Meanwhile torch's tracer and compiler make their fake tensors in this mode."""
    return lookup("torch._guards.tracing")(lookup("torch._guards.TracingContext")(fake_mode))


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
