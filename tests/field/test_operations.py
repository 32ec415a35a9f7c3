"""The one table of torch's operations, and the two watchers."""

import ast
import math
from pathlib import Path

import pytest
import torch

import aca
from aca._field.watchers import DispatchWatcher, FunctionWatcher, watching_draws
from aca._torch.transforms import running_eagerly
from tests.helpers import leaf

READS = {
    "item": lambda t, z: t.item(),
    "float": lambda t, z: float(t.detach()),
    "tolist": lambda t, z: t.tolist(),
    "numpy": lambda t, z: float(t.detach().numpy()),
    "tensor": lambda t, z: torch.tensor([t]),
    "as_tensor": lambda t, z: torch.as_tensor([t]),
    "new_tensor": lambda t, z: z.new_tensor([t]),
}
every_read = pytest.mark.parametrize("read", READS.values(), ids=READS)
pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")


def field_that(read):
    return lambda t, z: (read(t, z) + 0 * z).cos()


@every_read
def test_learned_time_that_passes_through_python_is_right_or_refused(read):
    t1 = leaf(2.0)
    aca.solve(field_that(read), torch.zeros(1), t1=t1).z.backward()
    assert t1.grad.item() == pytest.approx(math.cos(2), rel=1e-4)
    with pytest.raises(aca.OptionError, match="as a Python number"):
        aca.solve(field_that(read), torch.zeros(1), t1=t1, method="rk4", h=0.3)


@pytest.mark.parametrize("name", ["item", "tolist"])
def test_compiled_field_cannot_hide_a_learned_time(name):
    def func(t, z):
        return math.cos(getattr(t, name)()) + 0 * z

    t1 = leaf(2.0)
    aca.solve(torch.compile(func, backend="eager"), torch.zeros(1), t1=t1).z.backward()
    assert t1.grad.item() == pytest.approx(math.cos(2), rel=1e-4)


@every_read
def test_field_that_reads_into_python_is_not_compiled(read, graphs):
    with pytest.warns(UserWarning, match="runs eagerly"):
        solution = aca.solve(field_that(read), torch.zeros(1), t1=2, compile=True)
    assert solution.z.item() == pytest.approx(math.sin(2), 1e-5)


@pytest.mark.parametrize("blank", [torch.ones_like, lambda t: t.new_ones(())])
def test_reading_only_the_shape_of_a_learned_time_hides_nothing(blank):
    t1 = leaf(2.0)
    aca.solve(lambda t, z: blank(t) * t.cos(), torch.zeros(()), t1=t1).z.backward()
    assert t1.grad.item() == pytest.approx(math.cos(2), 1e-3)


def test_switch_in_a_time_that_has_passed_through_python_is_located():
    def func(t, z):
        is_on = (z.new_tensor([t]) > 0.7) & (z.new_tensor([t]) < 0.701)
        return 1000 * is_on.to(z.dtype)

    solution = aca.solve(func, torch.zeros(1, dtype=torch.float64))
    assert solution.z.item() == pytest.approx(1, 1e-4)


def test_field_with_a_higher_order_operator_is_not_compiled(graphs):
    def func(t, z):
        return torch.ops.higher_order.cond(t < 2, torch.neg, torch.exp, (z,))

    with pytest.warns(UserWarning, match="runs eagerly"):
        solution = aca.solve(func, torch.ones(1), compile=True)
    assert solution.z.item() == pytest.approx(math.exp(-1), 1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_only_the_dispatch_watcher_sees_torchscript():
    scripted = torch.jit.trace(lambda x: x.exp(), torch.ones(1))
    x = torch.ones(1)
    seen = []

    def on_call(call):
        seen.append(call.facts.name)
        return call.run()

    def on_operator(op, args, kwargs):
        seen.append(op)
        return op(*args, **kwargs)

    for watcher in (FunctionWatcher(on_call), DispatchWatcher(on_operator)):
        with watcher:
            scripted(x).sin()
    assert seen == ["sin", torch.ops.aten.exp.default, torch.ops.aten.sin.default]


def test_dynamo_leaves_a_dispatch_handler_alone():
    is_traced = []

    def on_operator(op, args, kwargs):
        is_traced.append(torch.compiler.is_dynamo_compiling())
        return op(*args, **kwargs)

    compiled = torch.compile(lambda x: x.exp(), backend="eager")
    x = torch.ones(1)
    with DispatchWatcher(on_operator):
        compiled(x)
    assert is_traced == [False]


def test_only_draws_are_given_to_a_watcher_of_draws():
    with watching_draws(lambda draw: torch.zeros_like(draw())):
        assert torch.rand(3).exp().tolist() == [1, 1, 1]


def test_there_are_two_watchers():
    package = Path(aca.__file__).parent
    handlers = [
        path.name
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ClassDef)
        and any(ast.unparse(base).endswith("Mode") for base in node.bases)
        and any(getattr(member, "name", "").startswith("__torch_") for member in node.body)
    ]
    assert handlers == ["watchers.py", "watchers.py"]


def test_compiling_resumes_after_eager_spells_that_overlap_as_in_two_threads():
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    first = running_eagerly()
    first.__enter__()
    with running_eagerly():
        first.__exit__(None, None, None)
        assert not is_compiled(torch.zeros(()))
    assert is_compiled(torch.zeros(()))
