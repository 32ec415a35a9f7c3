"""How much of the package a plain solve goes through. These counts are exact."""

import ast
import sys
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import aca

PACKAGE = Path(aca.__file__).parent
SOURCES = {*PACKAGE.glob("*.py"), *PACKAGE.glob("_*/**/*.py"), *PACKAGE.glob("solvers/*.py")}


def calls_by_file(options):
    """Of the README's solve and its gradient. The first run fills the caches, and is not counted.

    Before Python 3.12 a comprehension is a call too, so the counts are highest there.
    """
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    z0 = torch.randn(16, 2)
    calls = Counter()

    def func(t, z):
        return net(z)

    def train():
        aca.solve(func, z0, options).z.square().mean().backward()

    def count(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("aca."):
            calls[frame.f_globals["__name__"]] += 1

    train()
    sys.setprofile(count)
    try:
        train()
    finally:
        sys.setprofile(None)
    return calls


def test_readme_call_enters_few_files():
    entered = calls_by_file({"method": "dopri5", "t0": 0.0, "t1": 2.0, "rtol": 1e-3})
    assert "aca._adjoint.sweep" in entered
    assert not [name for name in entered if name.startswith(("aca._compile", "aca._switches"))]
    assert len(entered) <= 45


def test_one_euler_step_and_its_gradient_take_few_calls():
    calls = calls_by_file({"method": "euler", "h": 1.0})
    assert calls["aca._adjoint.sweep"]
    assert calls.total() <= 800


def all_nodes():
    return [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text("utf-8")))]


def test_few_statements_assign_several_values():
    assignments = [node for node in all_nodes() if isinstance(node, ast.Assign)]
    packed = [x for x in assignments if type(x.targets[0]) is type(x.value) is ast.Tuple]
    assert assignments
    assert len(packed) <= 100


def test_few_types_are_any():
    assert 0 < sum(isinstance(node, ast.Name) and node.id == "Any" for node in all_nodes()) <= 350
