"""`patch_torchdiffeq`, on packages that import torchdiffeq before it and after it."""

import importlib
import sys

import pytest
import torch
import torchcde
import torchdiffeq
from torch import nn

import aca
from tests.helpers import assert_same

NAMES = ("odeint", "odeint_adjoint", "odeint_event", "odeint_dense")
THEIRS = [getattr(torchdiffeq, name) for name in NAMES]
OURS = [getattr(aca, name) for name in NAMES]

# Other tests, and the benchmarks, hold torchdiffeq's functions in their parameters.
pytestmark = pytest.mark.filterwarnings("ignore:These still hold")


def current():
    return [getattr(torchdiffeq, name) for name in NAMES]


@pytest.fixture(autouse=True)
def _leaves_no_patch():
    yield
    assert current() == THEIRS


@pytest.fixture
def client(tmp_path, monkeypatch):
    """Imports a module with the given source."""
    monkeypatch.syspath_prepend(tmp_path)

    def load(source):
        (tmp_path / "ode_client.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module("ode_client")

    yield load
    sys.modules.pop("ode_client", None)


def test_only_the_four_functions_change():
    private = sys.modules["torchdiffeq._impl.odeint"]
    before = dict(vars(torchdiffeq)), dict(vars(private))
    with aca.patch_torchdiffeq():
        assert vars(torchdiffeq) == before[0] | dict(zip(NAMES, OURS, strict=True))
        assert vars(private) == before[1]


def test_it_holds_until_every_patch_is_undone():
    first, second = aca.patch_torchdiffeq(), aca.patch_torchdiffeq()
    first.undo()
    first.undo()
    assert current() == OURS
    second.undo()


def test_an_error_ends_the_patch():
    with pytest.raises(ZeroDivisionError), aca.patch_torchdiffeq():
        1 / 0  # noqa: B018
    assert current() == THEIRS


@pytest.mark.parametrize("source", ["torchdiffeq", "torchdiffeq._impl.adjoint"])
def test_module_imported_before(client, source):
    module = client(f"from {source} import odeint_adjoint as solve")
    with aca.patch_torchdiffeq() as patch:
        assert module.solve is aca.odeint_adjoint
    assert module.solve is torchdiffeq.odeint_adjoint
    assert not any(name.startswith("ode_client") for name in patch.missed)


def test_module_imported_meanwhile(client):
    with aca.patch_torchdiffeq():
        module = client(
            "from torchdiffeq import odeint\nfrom torchdiffeq._impl.misc import Perturb"
        )
        assert module.odeint is aca.odeint
    assert module.odeint is torchdiffeq.odeint


@pytest.mark.parametrize("imported", ["before", "meanwhile"])
def test_module_that_chose_aca_keeps_it(client, imported):
    if imported == "before":
        client("from aca import odeint")
    with aca.patch_torchdiffeq():
        module = client("from aca import odeint")
    assert module.odeint is aca.odeint


def test_what_the_user_assigned_meanwhile_stays(client):
    module = client("from torchdiffeq import odeint")
    with aca.patch_torchdiffeq():
        module.odeint = print
    assert module.odeint is print


@pytest.mark.parametrize(
    "source",
    [
        "def held(solver=odeint): pass",
        "held = {'plain': odeint}",
        "import functools\nheld = functools.partial(odeint, rtol=1e-3)",
        "class held:\n    solver = staticmethod(odeint)",
        "class held:\n    def __init__(self, *, solver=odeint): pass",
        "held = (lambda solver: lambda: solver)(odeint)",
        "class Model: pass\nheld = Model()\nheld.solver = odeint",
    ],
)
def test_it_names_what_it_missed(client, source):
    client(f"from torchdiffeq import odeint\n{source}")
    with pytest.warns(UserWarning, match=r"ode_client\.held"), aca.patch_torchdiffeq() as patch:
        assert [x for x in patch.missed if x.startswith("ode_client")] == ["ode_client.held"]


def test_without_torchdiffeq(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdiffeq", None)
    with pytest.raises(ImportError, match="pip install torchdiffeq"):
        aca.patch_torchdiffeq()


class ControlledField(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.callers = nn.Linear(3, 6), set()

    def forward(self, t, z):
        frame = sys._getframe()
        while frame:
            self.callers.add(frame.f_globals["__name__"].partition(".")[0])
            frame = frame.f_back
        return self.layer(z).tanh().reshape(-1, 3, 2)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("adjoint", [False, True])
def test_torchcde_gets_backpropagations_gradient(adjoint):
    func, z0 = ControlledField(), torch.randn(4, 3, requires_grad=True)
    path = torchcde.CubicSpline(torchcde.natural_cubic_coeffs(torch.randn(4, 5, 2)))

    def run(adjoint):
        func.callers.clear()
        steps = {"method": "rk4", "options": {"step_size": 0.5}}
        z = torchcde.cdeint(path, func, z0, path.interval, adjoint=adjoint, **steps)
        return z, torch.autograd.grad(z.square().sum(), [z0, *func.parameters()])

    expected = run(adjoint=False)
    with aca.patch_torchdiffeq():
        assert_same(run(adjoint), expected)
    assert func.callers & {"aca", "torchdiffeq"} == {"aca"}
