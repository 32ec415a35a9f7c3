"""What users store: pickles that outlive a move of the private modules, and their migrations."""

from __future__ import annotations

import copyreg
import math
import sys
from types import ModuleType
from typing import Any

import numpy as np
import torch

from aca._field.state import Layout
from aca._problem.span import Extent
from aca._solution import Solution, evaluator_of
from aca._stats import Stats
from aca._stepping.dense import DenseOutput, Evaluator

# Pickles that name only `aca`, so that saved files outlive a move of the private modules.
#
# Pickle would store a class under the module that defines it. Instead, an instance of a public
# class is stored as the call `aca._blank("ODEBlock")`, followed by its state.

_CLASSES: dict[str, Any] = {}


def register(kind: type) -> None:
    """Save instances of this class under its public name. A user's subclass keeps its own name."""
    _CLASSES[kind.__name__] = kind
    copyreg.pickle(kind, _reduce)
    if not issubclass(kind, Exception):
        # `torch.load(weights_only=True)` allows a class under its `__module__`, so a user's
        # `safe_globals([aca.ODEBlock])` would match neither `aca._blank` nor the `aca.ODEBlock` of
        # older files. The class of the field still needs the user's permission.
        torch.serialization.add_safe_globals([_blank, (kind, f"aca.{kind.__name__}")])


def register_reduction(kind: type, reduce: Any, rebuild: Any) -> None:
    """Save instances of this class as plain data, from which the function `rebuild` makes one."""
    copyreg.pickle(kind, reduce)
    torch.serialization.add_safe_globals([rebuild])


def _blank(name: str, *args: Any) -> Any:
    """An instance without state. Saved files call this, so its name and arguments must stay."""
    if name not in _CLASSES:
        raise ValueError(f"This file holds an aca.{name}; it needs a newer aca.")
    return _CLASSES[name].__new__(_CLASSES[name], *args)


_blank.__module__ = "aca"


def _reduce(instance: Any) -> tuple[Any, ...]:
    name = type(instance).__name__
    if isinstance(instance, Exception):
        return _blank, (name, *instance.args), vars(instance)
    _, _, state, *_ = instance.__reduce_ex__(2)
    return _blank, (name,), state


_FORMAT = 4
_TENSORS = ("t", "z", "event_t", "event_times", "reached", "failed", "switch_times")
_OF_DENSE = ("interpolants", "spans", "valid_until", "in_unit_time", "direction")
_OF_EVALUATOR = ("end", "eps", "is_whole", "last", "last_time", "event_t")

Data = dict[str, Any]


def reduce_solution(solution: Solution) -> tuple[Any, ...]:
    data = {name: getattr(solution, name) for name in _TENSORS}
    evaluator, stats = _evaluator_data(evaluator_of(solution)), dict(vars(solution.stats))
    return _open_solution, ({**data, "format": _FORMAT, "stats": stats, "evaluator": evaluator},)


def _open_solution(data: Data) -> Solution:
    """Saved files call this as `aca._open_solution`, so its name and argument must stay."""
    if data["format"] > _FORMAT:
        raise ValueError(f"This Solution has format {data['format']}; it needs a newer aca.")
    evaluator = data["evaluator"]
    if evaluator is not None:
        evaluator = _evaluator(evaluator) if data["format"] == _FORMAT else from_format_3(evaluator)
    tensors: Data = {name: data.get(name) for name in _TENSORS}
    return Solution(**tensors, stats=Stats(**data["stats"]), _evaluate=evaluator)


_open_solution.__module__ = "aca"
torch.serialization.add_safe_globals([Stats])  # which users also save by itself


def _evaluator_data(evaluator: Evaluator | None) -> Data | None:
    if evaluator is None:
        return None
    data = {name: getattr(evaluator, name) for name in _OF_EVALUATOR}
    data |= {name: getattr(evaluator.dense, name) for name in _OF_DENSE}
    data |= {"eps": float(evaluator.eps), "is_whole": bool(evaluator.is_whole)}
    return data | {"like": evaluator.layout.example(), "weights": evaluator.dense.weights.tolist()}


def _evaluator(data: Data) -> Evaluator:
    dense = DenseOutput(weights=np.array(data["weights"]), **{x: data[x] for x in _OF_DENSE})
    return Evaluator(dense, Layout(data["like"]), **{x: data[x] for x in _OF_EVALUATOR})


# Opening a `Solution` of format 1, 2 or 3.
#
# Formats 1 and 2 hold private objects as they were then. Those load as bare records, which have the
# same facts as the plain data of format 3.

_OLD_CLASSES = {
    "aca._dense": ["Dense"],
    "aca._state": ["Layout"],
    "aca._problem.state": ["Layout"],
    "aca._solution": ["Evaluator"],
    "aca._forward.dense": ["Dense", "Readings"],
    "aca._turns.dense": ["SampleDense", "SampleEvaluator"],
    "aca._problem.schedule": ["Schedule"],
}


class _Record:
    """An object of a class that is gone. Unpickling fills in its attributes."""


def from_format_3(data: dict[str, Any]) -> Evaluator:
    layout, eps = Layout(data["like"]), data["eps"]
    if "knots" in data:  # of the scalar loop
        direction = math.copysign(1, data["knots"][-1] - data["knots"][0])
        parts = data["pieces"], np.array(data["coefficients"])
        dense = DenseOutput.of_steps(data["knot_tensor"], direction, *parts)
        return Evaluator(dense, layout, dense.direction * data["end"], eps, data["is_whole"])
    *last, end = data["last"]
    end, is_whole = end.detach(), "pieces" in data
    if is_whole:
        (*members, spans), ends, weights = data["pieces"], data["piece_ends"], data["coefficients"]
        dense = DenseOutput(members, spans, ends, np.array(weights), True, data["direction"])
    else:
        dense = DenseOutput.only_at(last, end, data["direction"])
    own_times = [*data["last_times"], None]
    return Evaluator(dense, layout, end, eps, is_whole, last, own_times[-2:][0], own_times[0])


def _from_records(old: Any) -> Evaluator:
    layout = Layout.__new__(Layout)
    vars(layout).update(vars(old.layout))
    data = {**vars(old), "like": layout.example()}
    if old.dense is not None:
        dense = vars(old.dense)
        data |= dense | {"knot_tensor": dense.get("knot_tensor", dense.get("lifted"))}
        data["piece_ends"] = dense.get("ends")
    if "schedule" in data:
        data |= {"direction": old.schedule.direction, "eps": old.schedule.eps}
    return from_format_3(data)


def _set_state(solution: Solution, state: dict[str, Any]) -> None:
    records = {name: _from_records(x) for name, x in state.items() if isinstance(x, _Record)}
    solution.__init__(**state | records)  # type: ignore[misc]


Solution.__setstate__ = _set_state  # type: ignore[attr-defined]
for _module, _names in _OLD_CLASSES.items():
    vars(sys.modules.setdefault(_module, ModuleType(_module))).update(
        dict.fromkeys(_names, _Record)
    )
vars(sys.modules["aca._problem.schedule"])["Extent"] = Extent
