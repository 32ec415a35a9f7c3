"""Pickles that outlive a move of the private modules, and opening those of earlier releases.

Pickle would store a class under the module that defines it. Instead, an instance of a public class
is stored as the call `aca._blank("ODEBlock")`, followed by its state. A `Solution` is stored as
plain data, which `aca._open_solution` reads.
"""

from __future__ import annotations

import copyreg
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from aca._field.state import Layout
from aca._problem.span import Extent
from aca._solution import Solution, evaluator_of
from aca._stats import Stats
from aca._stepping.dense import DenseOutput, Evaluator

Data = dict[str, Any]
"""Stored values, by name."""

_FORMAT = 5
_TENSORS = ("t", "z", "z1", "event_t", "event_times", "reached", "failed", "switch_times")
_OF_DENSE = ("interpolants", "spans", "valid_until", "in_unit_time", "direction")
_OF_EVALUATOR = ("end", "eps", "is_whole", "last", "last_time", "event_t")

# The private classes that files of formats 1 and 2 name, by their modules of that time.
_OLD_CLASSES = {
    "aca._dense": ["Dense"],
    "aca._state": ["Layout"],
    "aca._problem.state": ["Layout"],
    "aca._solution": ["Evaluator"],
    "aca._forward.dense": ["Dense", "Readings"],
    "aca._turns.dense": ["SampleDense", "SampleEvaluator"],
    "aca._problem.schedule": ["Schedule"],
}

_CLASSES: dict[str, type[object]] = {}
"""The public classes, by name."""


def register(kind: type) -> None:
    """Save instances of this class under its public name. A user's subclass keeps its own name."""
    _CLASSES[kind.__name__] = kind
    copyreg.pickle(kind, _reduce)
    if not issubclass(kind, Exception):
        # `torch.load(weights_only=True)` allows a class under its `__module__`, so a user's
        # `safe_globals([aca.ODEBlock])` would match neither `aca._blank` nor the `aca.ODEBlock` of
        # older files. The class of the field still needs the user's permission.
        torch.serialization.add_safe_globals([_blank, (kind, f"aca.{kind.__name__}")])


def register_reduction(
    kind: type, reduce: Callable[..., tuple[Any, ...]], rebuild: Callable[..., object]
) -> None:
    """Save instances of this class as plain data, from which the function `rebuild` makes one."""
    copyreg.pickle(kind, reduce)
    torch.serialization.add_safe_globals([rebuild])


def _blank(name: str, *args: object) -> object:
    """An instance without state. Saved files call this, so its name and arguments must stay."""
    if name not in _CLASSES:
        raise ValueError(f"This file holds an aca.{name}; it needs a newer aca.")
    kind = _CLASSES[name]
    return kind.__new__(kind, *args)


_blank.__module__ = "aca"


def _reduce(instance: object) -> tuple[Any, ...]:
    name = type(instance).__name__
    if isinstance(instance, Exception):
        return _blank, (name, *instance.args), vars(instance)
    state = instance.__reduce_ex__(2)[2]  # after the constructor and its arguments
    return _blank, (name,), state


# A `Solution` as plain data.


def reduce_solution(solution: Solution) -> tuple[Any, ...]:
    data = {name: getattr(solution, name) for name in _TENSORS}
    data["format"] = _FORMAT
    data["stats"] = dict(vars(solution.stats))
    data["evaluator"] = _evaluator_data(evaluator_of(solution))
    return _open_solution, (data,)


def _open_solution(data: Data) -> Solution:
    """Saved files call this as `aca._open_solution`, so its name and argument must stay."""
    if data["format"] > _FORMAT:
        raise ValueError(f"This Solution has format {data['format']}; it needs a newer aca.")
    if data["evaluator"] is None:
        evaluator = None
    elif data["format"] >= 4:
        evaluator = _evaluator(data["evaluator"])
    else:
        evaluator = _from_format_3(data["evaluator"])
    tensors: Data = {name: data.get(name) for name in _TENSORS}
    if data["format"] < 5:
        tensors["z1"] = _last_state(data)
    return Solution(**tensors, stats=Stats(**data["stats"]), _evaluate=evaluator)


def _last_state(data: Data) -> object:
    """Formats before 5 have no `z1`. With `t_eval`, the solve may have gone on past its outputs."""
    batch_dims = 0 if data.get("failed") is None else 1
    return data["z"] if data["t"].dim() == batch_dims else None


_open_solution.__module__ = "aca"
torch.serialization.add_safe_globals([Stats])  # which users also save by itself


def _evaluator_data(evaluator: Evaluator | None) -> Data | None:
    if evaluator is None:
        return None
    data = {name: getattr(evaluator, name) for name in _OF_EVALUATOR}
    data |= {name: getattr(evaluator.dense, name) for name in _OF_DENSE}
    data["eps"] = float(evaluator.eps)
    data["is_whole"] = bool(evaluator.is_whole)
    data["like"] = evaluator.layout.example()
    data["weights"] = evaluator.dense.weights.tolist()
    return data


def _evaluator(data: Data) -> Evaluator:
    of_dense = {name: data[name] for name in _OF_DENSE}
    of_evaluator = {name: data[name] for name in _OF_EVALUATOR}
    dense = DenseOutput(weights=np.array(data["weights"]), **of_dense)
    return Evaluator(dense, Layout(data["like"]), **of_evaluator)


# Opening a `Solution` of format 1, 2 or 3.
#
# Formats 1 and 2 hold private objects as they were then. Those load as bare records, which have the
# same facts as the plain data of format 3.


class _Record:
    """An object of a class that is gone. Unpickling fills in its attributes."""


def _from_format_3(data: Data) -> Evaluator:
    if "knots" in data:
        return _from_scalar_loop(data)
    return _from_batched_loop(data)


def _from_scalar_loop(data: Data) -> Evaluator:
    direction = math.copysign(1, data["knots"][-1] - data["knots"][0])
    weights = np.array(data["coefficients"])
    dense = DenseOutput.of_steps(data["knot_tensor"], direction, data["pieces"], weights)
    end = dense.direction * data["end"]
    return Evaluator(dense, Layout(data["like"]), end, data["eps"], data["is_whole"])


def _from_batched_loop(data: Data) -> Evaluator:
    *last, end = data["last"]
    end = end.detach()
    is_whole = "pieces" in data
    if is_whole:
        *interpolants, spans = data["pieces"]
        dense = DenseOutput(
            interpolants=interpolants,
            spans=spans,
            valid_until=data["piece_ends"],
            weights=np.array(data["coefficients"]),
            in_unit_time=True,
            direction=data["direction"],
        )
    else:
        dense = DenseOutput.only_at(last, end, data["direction"])
    last_times = list(data["last_times"])
    return Evaluator(
        dense=dense,
        layout=Layout(data["like"]),
        end=end,
        eps=data["eps"],
        is_whole=is_whole,
        last=last,
        last_time=last_times[-1] if last_times else None,
        event_t=last_times[0] if last_times else None,
    )


def _from_records(old: Any) -> Evaluator:
    layout = Layout.__new__(Layout)
    vars(layout).update(vars(old.layout))
    data = {**vars(old), "like": layout.example()}
    if old.dense is not None:
        dense = vars(old.dense)
        data |= dense
        data["knot_tensor"] = dense.get("knot_tensor", dense.get("lifted"))
        data["piece_ends"] = dense.get("ends")
    if "schedule" in data:
        data |= {"direction": old.schedule.direction, "eps": old.schedule.eps}
    return _from_format_3(data)


def _set_state(solution: Solution, state: Data) -> None:
    records = {name: _from_records(x) for name, x in state.items() if isinstance(x, _Record)}
    solution.__init__(**state | records, z1=_last_state(state))  # type: ignore[misc]


Solution.__setstate__ = _set_state  # type: ignore[attr-defined]
for _name, _classes in _OLD_CLASSES.items():
    _module = sys.modules.setdefault(_name, ModuleType(_name))
    vars(_module).update(dict.fromkeys(_classes, _Record))
vars(sys.modules["aca._problem.schedule"])["Extent"] = Extent
