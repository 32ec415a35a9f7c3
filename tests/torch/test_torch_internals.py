"""What the package relies on in private torch APIs, and what it does when one is missing.

That the compiler's APIs work is tested in test_compile.py.
"""

import ast
import importlib
import re
import sys
import threading
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import aca
from aca._torch import autograd as _torch
from aca._torch import compiler, messages, support, transforms
from aca._torch.fsdp import accumulates_into_all_leaves
from aca._torch.saved import active_hooks, require_unmodified, saved_by
from tests.helpers import leaf

ROOT = Path(__file__).parents[2]
NOT_TORCH = {"_asdict", "_fields", "_make", "_replace", "_getframe", "_pytest", "_adjoint"}
UNDOCUMENTED = {
    "cdata",
    "maybe_clear_saved_tensors",
    "current_callable",
    "reductions",
    "experimental",
}


def defined_names(tree):
    nodes = list(ast.walk(tree))
    stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    return (
        {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
        | {n.id for n in stored if isinstance(n, ast.Name)}
        | {n.attr for n in stored if isinstance(n, ast.Attribute) and is_self(n.value)}
    )


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def is_private(dotted):
    parts = set(dotted.split(".")) - NOT_TORCH
    return any(part in UNDOCUMENTED or re.fullmatch(r"_[a-zA-Z]\w*", part) for part in parts)


def private_uses(tree, inherited=frozenset()):
    """The nodes that rely on torch's internals. `self` may also use the `inherited` names."""
    own = defined_names(tree)

    def relies(node):
        match node:
            case ast.Import(names=names):
                return any(n.name.startswith("torch") and is_private(n.name) for n in names)
            case ast.ImportFrom(module=str(module), names=names) if module.startswith("torch"):
                return any(is_private(f"{module}.{n.name}") for n in names)
            case ast.Attribute(value=value, attr=name):
                is_ours = name in own or (is_self(value) and name in inherited)
                return is_private(name) and not is_ours
            case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]+", text):
                return is_private(text) and text not in own and not text.startswith("aca.")
            case ast.Compare() | ast.Call(func=ast.Attribute(attr="startswith" | "search")):
                # The text of an error, or the name of a class.
                return re.search(
                    r"\bstr\(e(rr\w*|xc\w*)?\)|'[A-Z][a-z]+[A-Z]\w*'", ast.unparse(node)
                )
        return False

    return [node for node in ast.walk(tree) if relies(node)]


def test_no_other_module_uses_them():
    paths = {path.resolve() for name in ("aca", "solvers") for path in (ROOT / name).rglob("*.py")}
    trees = {p: ast.parse(p.read_text("utf-8")) for p in paths if p.parent.name != "_torch"}
    assert {"solvers", "aca", "_field"} <= {path.parent.name for path in trees}
    inherited = set().union(*map(defined_names, trees.values()))
    uses = [
        f"{path.name}:{node.lineno}: {ast.unparse(node)}"
        for path, tree in trees.items()
        for node in private_uses(tree, inherited)
    ]
    assert uses == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.multiprocessing.reductions import StorageWeakRef",
        "torch._C.anything()",
        "tensor._version",
        "self._parameters",
        "tensor._backward_hooks = None",
        "getattr(node, '_saved_self')",
        "attributes['_buffers']",
        "'torch._dynamo' in sys.modules",
        "StorageWeakRef(storage).cdata",
        "type(tensor).__name__ == 'FlatParameter'",
        "'RegisterPostBackwardFunctionBackward' in names",
        "'vmap' in str(error)",
        "'a second time' not in str(error)",
        "str(error).startswith('element 0')",
    ],
)
def test_the_search_finds(source):
    assert private_uses(ast.parse(source))


def test_operators_and_their_owners():
    @torch.library.custom_op("aca_tests::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    own = [torch.ops.aten.sign, torch.ops.aten.sign.default]
    foreign = [torch.ops.aca_tests.same, torch.ops.aca_tests.same.default]
    assert all(map(_torch.is_operator, own + foreign))
    assert not _torch.is_operator(torch.sign)
    assert [_torch.is_torchs_own(op) for op in own + foreign] == [True, True, False, False]


def test_versions():
    with torch.inference_mode():
        uncounted = torch.ones(1)
    assert _torch.versions([torch.ones(1), torch.ones(1).add_(1), uncounted]) == [0, 1, 0]


def test_base_and_removing_hooks():
    x = leaf([1.0, 2.0])
    assert _torch.base_of(x) is None
    assert _torch.base_of(x[0]) is x
    x.register_hook(torch.neg)
    _torch.remove_hooks(x)
    assert torch.autograd.grad(x[0], x)[0][0] == 1


def test_transforms_active():
    seen = [transforms.transforms_active()]
    torch.func.vmap(lambda x: seen.append(transforms.transforms_active()) or x)(torch.ones(1))
    with forward_ad.dual_level():
        seen.append(transforms.transforms_active())
    assert seen == [False, True, True]


def seen_inside(transform, look):
    seen = []
    transform(lambda x: seen.append(look(x)) or x)(torch.tensor(1.0))
    return seen[0]


def vmapped(function):
    return lambda x: torch.func.vmap(function)(x[None])


def with_tangent(function):
    return lambda x: torch.func.jvp(function, (x,), (x,))


def with_dual(function):
    def call(x):
        with forward_ad.dual_level():
            function(forward_ad.make_dual(x, x))

    return call


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda f: f, (False, False, False)),
        (torch.func.grad, (False, False, True)),
        (vmapped, (False, True, False)),
        (with_tangent, (True, False, False)),
        (with_dual, (True, False, False)),
        (torch.func.jacfwd, (True, True, False)),
        (lambda f: vmapped(torch.func.grad(f)), (False, True, True)),
        (lambda f: torch.func.grad(lambda x: vmapped(f)(x)[0]), (False, True, True)),
        (lambda f: lambda x: vmapped(f)(x.requires_grad_()), (False, True, True)),
    ],
)
def test_which_transforms_are_active(transform, expected):
    def look(x):
        return transforms.forward_mode_active(), transforms.vmap_active(), transforms.has_graph(x)

    assert seen_inside(transform, look) == expected


@pytest.mark.parametrize(
    ("transform", "expected"),
    [(torch.func.vmap, 0), (torch.func.grad, 1), (torch.func.jacfwd, 1), (torch.func.hessian, 2)],
)
def test_derivative_levels(transform, expected):
    seen = []

    def function(x):
        seen.append(transforms.derivative_levels())
        return x.square().sum()

    transform(function)(torch.ones(2))
    assert seen == [expected]


def test_a_custom_function_is_told_from_no_grad():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(_torch.inside_custom_function())
            return x.clone()

    Noting.apply(torch.ones(1))
    with torch.no_grad():
        seen.append(_torch.inside_custom_function())
    assert seen == [True, False]


def test_outside_transforms_vmap_allows_random_numbers():
    def draw(_):
        with transforms.outside_transforms():
            return torch.rand((), generator=torch.Generator().manual_seed(0)).item()

    assert seen_inside(vmapped, draw) == draw(None)


def hide_exp_and_show_sin(mode, hidden):
    x = torch.ones(1)
    with mode:
        with hidden():
            x.exp()
        x.sin()


def test_unwatched_hides_from_function_modes():
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen = []
    hide_exp_and_show_sin(Watching(), _torch.unwatched)
    assert seen == [torch.Tensor.sin]


def test_unrecorded_hides_from_dispatch_modes():
    class Recording(_torch.LightDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen = []
    hide_exp_and_show_sin(Recording(), _torch.unrecorded)
    assert seen == [torch.ops.aten.sin.default]


def test_converting_module_is_asked_when_its_parent_is_converted():
    class Doubling(_torch.ConvertingModule):
        def convert_tensor(self, tensor, convert):
            return 2 * convert(tensor)

    child = Doubling()
    child.register_buffer("x", torch.ones((), dtype=torch.float32))
    torch.nn.Sequential(child).double()
    assert (child.x.item(), child.x.dtype) == (2, torch.float64)


def test_differentiated_by_caller_concerns_one_node(device):
    def note_thread(x):
        x.grad_fn.register_hook(lambda *_: threads.append(threading.current_thread()))
        return x

    threads, x = [], torch.ones(2, device=device, requires_grad=True)
    (y,) = _torch.differentiated_by_caller([note_thread(3 * note_thread(2 * x))])
    y.mul_(5).sum().backward()
    assert x.grad.tolist() == [30, 30]
    assert [x is threading.current_thread() for x in threads] == [True, x.is_cpu]
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_depends_on_traced_input():
    constant, seen = torch.ones(1), []

    def function(x):
        tensors = (x, x.exp() + constant, constant, constant * 2, constant.type_as(x))
        seen.extend(map(compiler.depends_on_traced_input, tensors))
        return x + 1

    torch.jit.trace(function, torch.ones(1, dtype=torch.float64), check_trace=False)
    assert seen == [True, True, False, False, False]


def test_while_loop_takes_the_carried_tensors_and_then_the_captured():
    carried, captured = [torch.tensor(1)], [torch.tensor(3)]
    found = compiler.while_loop(lambda x, _: x < 10, lambda x, by: (x * by,), carried, captured)
    assert [x.item() for x in found] == [27]


def test_saved_tensor_hooks_active():
    with torch.autograd.graph.save_on_cpu():
        assert _torch.saved_tensor_hooks_active()
    assert not _torch.saved_tensor_hooks_active()


def test_saved_tensor_hooks_are_suspended_and_come_back_in_order():
    packed, x = [], leaf(1.0)

    def noting(name):
        return torch.autograd.graph.saved_tensors_hooks(lambda _: packed.append(name), print)

    with noting("outer"):
        with noting("inner"):
            with _torch.saved_tensor_hooks_suspended():
                x.sin()
            x.sin()
        x.sin()
    assert packed == ["inner", "outer"]


def test_calling_a_node_undoes_broadcasting_and_promotion():
    x = torch.ones(1, dtype=torch.float32, requires_grad=True)
    y = x * torch.tensor([2.0, 3.0], dtype=torch.float64)
    ((edge, share),) = _torch.call_node(y.grad_fn, {0: torch.ones_like(y)})
    assert edge == y.grad_fn.next_functions[0]
    assert (share.dtype, share.tolist()) == (torch.float32, [5])


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_hooks_on_a_node_are_seen(register):
    node = leaf(1.0).sin().grad_fn
    assert [_torch.has_node_hooks(node), _torch.has_node_hooks(node)] == [False, False]
    getattr(node, register)(print)
    assert _torch.has_node_hooks(node)


def test_saved_tensors_are_released_unless_the_graph_is_retained():
    seen = []

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            _torch.release_saved_tensors(ctx)
            try:
                seen.append((_torch.graph_is_retained(), len(ctx.saved_tensors)))
            except RuntimeError:
                seen.append((_torch.graph_is_retained(), 0))
            return gradient

    y = Identity.apply(leaf(1.0))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [(True, 1), (False, 0)]


def test_backward_pass_id_and_batched_cotangents():
    x, seen = leaf(1.0), []
    x.register_hook(lambda g: seen.append((_torch.backward_pass_id(), transforms.is_batched(g))))
    torch.autograd.grad(2 * x, x)
    torch.autograd.grad(2 * x, x, torch.ones(3), is_grads_batched=True)
    assert seen[0][0] != seen[1][0]
    assert [is_batched for _, is_batched in seen] == [False, True]


def test_nodes():
    x = leaf([1.0, 2.0])
    older, mark, newer = x.exp(), _torch.next_node_number(), x.double().sin()
    assert _torch.node_number(older.grad_fn) < mark <= _torch.node_number(newer.grad_fn)
    assert type(older.grad_fn.next_functions[0][0]) is _torch.AccumulateGrad
    assert _torch.result_types([newer.grad_fn]) == [(torch.float64, [2])]
    assert [saved.data_ptr() for saved in saved_by(older.grad_fn).tensors] == [older.data_ptr()]


def test_pull_back_and_muted_hooks():
    x, unused = leaf(3.0), leaf(1.0)
    x.register_hook(torch.neg)
    with _torch.hooks_muted([x]):
        assert _torch.pull_back([x * x], [torch.tensor(2.0)], [x, unused], False) == (12, None)
    assert torch.autograd.grad(x * x, x) == (-6,)
    assert x.grad is None


def test_parametrizations_cached():
    with nn.utils.parametrize.cached():
        assert _torch.parametrizations_cached()
    assert not _torch.parametrizations_cached()


def test_module_internals():
    module = nn.BatchNorm1d(2)
    assert {*_torch.MODULE_CONTENTS, *_torch.MODULE_HOOKS} < set(vars(module))
    names = _torch.script_attribute_names(torch.jit.script(module))
    assert {"weight", "running_mean", "training"} <= set(names)


def test_module_buffers():
    module = nn.BatchNorm1d(2)
    buffers = _torch.module_attributes(module)[_torch.MODULE_BUFFERS]
    assert list(map(id, buffers.values())) == list(map(id, module.buffers()))


def test_storages():
    x, y = torch.ones(2, device="meta"), torch.ones(2, device="meta")
    ids = [_torch.storage_id(tensor.untyped_storage()) for tensor in (x, x[1:], y)]
    assert ids[0] == ids[1] != ids[2]
    reference = _torch.StorageWeakRef(x.untyped_storage())
    assert not reference.expired()
    del x
    assert reference.expired()


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch is built without FSDP")
def test_fsdp_class_names():
    flat = resolve_name("torch.distributed.fsdp._flat_param.FlatParameter")
    group = resolve_name("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    (marked,) = group.RegisterPostBackwardFunction.apply(None, leaf(1.0))
    assert _torch.is_sharded_by_fsdp([torch.ones(1).as_subclass(flat)], [])
    assert _torch.is_sharded_by_fsdp([], [marked.grad_fn])
    assert not _torch.is_sharded_by_fsdp([nn.Parameter(marked)], [marked.exp().grad_fn])


def backward_twice():
    y = leaf(1.0).exp()
    y.backward()
    y.backward()


@pytest.mark.parametrize(
    ("fail", "expected"),
    [
        (lambda: torch.autograd.grad(torch.ones(()), leaf(1.0)), messages.is_no_grad_error),
        (lambda: torch.ones(()).register_hook(print), messages.is_no_grad_error),
        (backward_twice, messages.is_freed_graph_error),
        (lambda: torch.func.vmap(torch.Tensor.item)(torch.ones(2)), messages.is_vmap_error),
    ],
)
def test_error_texts(fail, expected):
    with pytest.raises(RuntimeError) as caught:
        fail()
    kinds = (messages.is_no_grad_error, messages.is_freed_graph_error, messages.is_vmap_error)
    assert [kind for kind in kinds if kind(caught.value)] == [expected]


class Absent:
    """Hides an attribute that a class inherits from C, where it cannot be deleted."""

    def __get__(self, instance, owner):
        raise AttributeError


def hide(patch, name):
    path, _, attribute = name.rpartition(".")
    owner = resolve_name(path)
    if isinstance(owner, type):
        patch.setattr(owner, attribute, Absent(), raising=False)
    else:
        patch.delattr(owner, attribute)


@pytest.fixture
def import_aca():
    """Imports a fresh copy of the package while torch is patched. Torch itself needs the names."""

    def unload():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] == "aca"}

    def fresh(change):
        with pytest.MonkeyPatch.context() as patch:
            change(patch)
            return importlib.import_module("aca")

    original, allowed = unload(), torch.serialization.get_safe_globals()
    yield fresh
    unload()
    sys.modules.update(original)
    torch.serialization.clear_safe_globals()  # the copy has registered its own classes
    torch.serialization.add_safe_globals(allowed)


def gradients(package, **options):
    torch.manual_seed(0)
    layer, z0 = nn.Linear(2, 2), torch.ones(2, requires_grad=True)

    def loss(z):
        return package.solve(
            lambda t, z: layer(z).tanh(), z, method="rk4", h=0.5, **options
        ).z.sum()

    # Under a checkpoint, saved-tensor hooks are active.
    total = loss(z0) if options else loss(z0) + checkpoint(loss, z0, use_reentrant=False)
    return torch.autograd.grad(total, [z0, *layer.parameters()])


def names_the_versions(name):
    return rf"{re.escape(name)}.*torch {re.escape(torch.__version__)} .*2\.11 to 2\.14"


@pytest.mark.parametrize(
    "name",
    [
        "torch.autograd.Variable._execution_engine",
        "torch.autograd.function.BackwardCFunction.maybe_clear_saved_tensors",
        "torch._C._autograd._get_current_graph_task_keep_graph",
        "torch._C._autograd._top_saved_tensors_default_hooks",
        "torch._C._functions.AccumulateGrad",
    ],
)
@pytest.mark.mostly_slow(3)
def test_a_missing_name_with_a_fallback_changes_no_gradient(import_aca, name):
    package = import_aca(lambda patch: hide(patch, name))
    torch.testing.assert_close(gradients(package), gradients(aca), rtol=0, atol=0)


def test_the_fallback_sees_saved_tensor_hooks(import_aca):
    name = "torch._C._autograd._top_saved_tensors_default_hooks"
    hooks_active = import_aca(
        lambda patch: hide(patch, name)
    )._torch.autograd.saved_tensor_hooks_active
    assert not hooks_active()
    with torch.autograd.graph.save_on_cpu():
        assert [hooks_active(), hooks_active()] == [True, True]


@pytest.mark.parametrize(
    ("version", "has_engine", "is_public"),
    [
        ("2.11.0a0+git1", True, False),
        ("2.14.1+cpu", True, False),
        ("2.14.1", False, True),
        ("2.15.0.dev1", True, True),
        ("3.0.0", True, True),
    ],
)
@pytest.mark.mostly_slow(3)
def test_the_engine_is_called_on_tested_versions_only(
    import_aca, monkeypatch, version, has_engine, is_public
):
    def change(patch):
        patch.setattr(torch, "__version__", version)
        if not has_engine:
            hide(patch, "torch.autograd.Variable._execution_engine")

    pull_back, calls, grad = import_aca(change)._torch.autograd.pull_back, [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: calls.append(a) or grad(*a, **k))
    x = leaf(3.0)
    assert pull_back([x * x], [torch.tensor(2.0)], [x, leaf(1.0)], False) == (12, None)
    assert bool(calls) == is_public


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("torch._C._autograd._get_sequence_nr", {}),
        ("torch.Tensor._backward_hooks", {}),
        ("torch.nn.utils.parametrize._cache_enabled", {}),
        ("torch.utils._python_dispatch.TorchDispatchMode", {"memory_budget": 2**20}),
        ("torch.utils._python_dispatch.TorchDispatchMode", {"compile": True}),
        ("torch.multiprocessing.reductions.StorageWeakRef", {"memory_budget": 2**20}),
    ],
)
@pytest.mark.mostly_slow(4)
def test_a_name_that_only_the_adjoint_needs(import_aca, name, options):
    package = import_aca(lambda patch: hide(patch, name))
    with pytest.raises(RuntimeError, match=names_the_versions(name)):
        gradients(package, **options)
    expected = gradients(aca, gradient="backprop")
    torch.testing.assert_close(gradients(package, gradient="backprop"), expected)


@pytest.mark.parametrize(
    "name", ["torch.Tensor._version", "torch._C._are_functorch_transforms_active"]
)
def test_a_name_that_every_solve_needs(import_aca, name):
    package = import_aca(lambda patch: hide(patch, name))
    with pytest.raises(RuntimeError, match=names_the_versions(name)):
        gradients(package, gradient="backprop")


def test_a_missing_table_of_modules(import_aca):
    init = nn.Module.__init__

    def init_without(self):
        init(self)
        del vars(self)["_forward_hooks_with_kwargs"]

    package = import_aca(lambda patch: patch.setattr(nn.Module, "__init__", init_without))
    with pytest.raises(RuntimeError, match=names_the_versions("Module._forward_hooks_with_kwargs")):
        gradients(package)


def test_a_missing_attribute_of_a_script_module():
    with pytest.raises(support.UnsupportedTorchError, match=names_the_versions("_concrete_type")):
        _torch.script_attribute_names(nn.Identity())


def test_a_missing_compiler_name_warns_and_runs_eagerly(import_aca, monkeypatch):
    name = "torch._functorch.compile_utils.fx_graph_cse"
    package = import_aca(lambda patch: None)  # its cache remembers the failure
    resolve_name("torch._inductor.compile_fx")
    hide(monkeypatch, name)
    monkeypatch.setenv("CXX", "no-such-compiler")  # or the native back end would serve
    with pytest.warns(UserWarning, match=names_the_versions(name)):
        found = gradients(package, compile=True)
    torch.testing.assert_close(found, gradients(aca, gradient="aca"))


def test_saved_tensors_are_read_without_their_hooks():
    x, unpacked = leaf([1.0, 2.0]), []
    hooks = (lambda tensor: [tensor], unpacked.append)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert active_hooks() == hooks
        node = x.exp().grad_fn
    assert saved_by(node) == ([], hooks[1], ["result"])
    require_unmodified([node])
    assert not unpacked


def test_modified_saved_tensor_is_found_before_a_backward_pass():
    factor = torch.ones(2)
    node = (leaf([1.0, 2.0]) * factor).grad_fn
    require_unmodified([node])
    factor.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        require_unmodified([node])


def test_plain_backward_is_told_from_other_passes():
    x, seen = leaf(1.0), []
    y = x.exp()
    y.register_hook(lambda _: seen.append(accumulates_into_all_leaves()))
    y.backward(retain_graph=True)
    y.backward(retain_graph=True, inputs=[x])
    torch.autograd.grad(y, x)
    assert seen == [True, False, False]


def test_only_a_tensor_that_shares_nothing_owns_its_memory():
    x = torch.ones(4)
    assert _torch.owns_memory(x)
    alias = x.detach()
    assert not _torch.owns_memory(alias)
    del x
    assert _torch.owns_memory(alias)
    assert not _torch.owns_memory(torch.ones(1).expand(4).detach())
    assert not _torch.owns_memory(torch.ones(4).to_sparse())
