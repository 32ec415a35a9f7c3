"""Allocating a compiled graph's small temporaries once per pass, and not at every call.

Inductor writes a Python function that allocates each temporary, makes views of it, and calls the
kernels. On a small problem the first two take longer than the kernels do. This module moves those
lines into an enclosing function. It relies on the form of the generated code, which is private:
where that looks different, nothing is moved.
"""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
from collections.abc import Callable
from typing import Any

from torch import Tensor

from aca._torch.support import IS_TESTED

Run = Callable[[list[Tensor]], list[Tensor]]

_ALLOCATE, _VIEW = "empty_strided_cpu", "reinterpret_tensor"
_LARGEST = 4096  # elements; for a larger temporary, keeping it costs more than allocating it


def with_workspace(run: Run) -> Callable[[], Run]:
    """What makes copies of `run`. Each has temporaries of its own, and is for one thread."""
    function: Any = getattr(run, "__func__", run)
    if not IS_TESTED or _ALLOCATE not in getattr(function, "__globals__", ()):
        return lambda: run
    try:
        call = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except OSError:  # the file has been removed from Inductor's cache
        return lambda: run
    if not isinstance(call, ast.FunctionDef) or not _is_straight(call):
        return lambda: run
    once, each_time = _split(call.body)
    source = "\n".join(
        [
            "def bind():",
            *(f"    {ast.unparse(line)}" for line in once),
            "    def call(args):",
            *(f"        {ast.unparse(line)}" for line in each_time),
            "    return call",
        ]
    )
    made: dict[str, Any] = {}
    exec(compile(source, "<compiled graph>", "exec"), function.__globals__, made)
    return made["bind"]


def _is_straight(call: ast.FunctionDef) -> bool:
    """Whether it is a list of simple statements that assign each name once, and then return."""
    *lines, last = call.body
    names = [x for x in ast.walk(call) if isinstance(x, ast.Name)]
    assigned = [x.id for x in names if isinstance(x.ctx, ast.Store)]
    return (
        isinstance(last, ast.Return)
        and all(isinstance(line, ast.Assign | ast.Expr | ast.Delete) for line in lines)
        and len(assigned) == len(set(assigned))
        and [argument.arg for argument in call.args.args][-1:] == ["args"]
        and not any(x.id == "self" for x in names)
    )


def _split(lines: list[ast.stmt]) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """The lines to run once, and those to run at every call."""
    # A result must have memory of its own. So must all that it may be a view of.
    returned = _names(lines[-1])
    for line in reversed(lines):
        if isinstance(line, ast.Assign) and returned & _names(line.targets[0]):
            returned |= _names(line.value)
    kept: set[str] = set()
    once: list[ast.stmt] = []
    each_time: list[ast.stmt] = []
    for line in lines:
        if isinstance(line, ast.Delete) and _names(line) <= kept:
            continue
        if isinstance(line, ast.Assign) and _is_constant(line.value, kept):
            targets = _names(line.targets[0])
            if not targets & returned:
                kept |= targets
                once.append(line)
                continue
        each_time.append(line)
    return once, each_time


def _is_constant(value: ast.expr, kept: set[str]) -> bool:
    """Whether this is a small allocation, or a kept tensor, or a view of one."""
    match value:
        case ast.Name(name):
            return name in kept
        case ast.Call(ast.Name(function), [ast.Name(base), *_]) if function == _VIEW:
            return base in kept
        case ast.Call(ast.Name(function), [shape, *_]) if function == _ALLOCATE:
            return not _names(shape) and math.prod(ast.literal_eval(shape)) <= _LARGEST
    return False


def _names(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
