"""The public function `scan`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from aca._adjoint.out_of_memory import advise_in_forward
from aca._errors import OptionError, bad_value
from aca._field.sharding import watching_for_shards
from aca._field.state import Nest
from aca._options import Options, changed
from aca._scan.step import StepField, is_taped
from aca._scan.tape import scan_by_checkpoints
from aca._stats import Stats
from aca._stepping.progress import time_bar
from aca._stepping.readout import Rows
from aca._torch.interrupts import holding_signals
from aca._torch.transforms import fsdp_may_be_active, has_graph, transforms_active, untraced
from aca.solvers.algebra import State


@untraced
@holding_signals
def scan(
    step: Callable[[Nest, Any], tuple[Nest, Nest]],
    z0: Nest,
    xs: Nest,
    *,
    checkpoints: int | None = None,
    memory_budget: int | str | None = None,
    progress: bool = False,
) -> tuple[Nest, Nest]:
    """Run `z, y = step(z, x)` for each x, differentiably, with the graph of one step at a time.

    The results are those of the plain loop, bit for bit. The backward pass takes each step again,
    with torch's generators, the buffers and the Python attributes as the step first found them.
    Python's and NumPy's random numbers, iterators, and lists or dicts of over 256 items are not
    restored. While gradients are recorded, every floating member of the state requires grad.

    Args:
        step: Returns the next state, and a `y` that is a nest of tensors or None. Every tensor that
            it uses gets its gradient. A history that needs gradients must be part of the state.
        z0: The first state: a tensor, or any nest of tuples, lists and dicts of tensors, of which
            at least one is floating or complex. Its nesting and shapes must not change.
        xs: A number of steps, and then x is the step's index. Or a list or a range of the xs. Or a
            tensor, or tuples and dicts of tensors, which are sliced along their first axis.
        checkpoints: The most states to store at once, `z0` included. The backward pass recomputes
            the others. Default: all.
        memory_budget: Bytes, or text such as "500MB". The scan stores as many states as fit beside
            one step's graph and the gradients. Not with `checkpoints`.
        progress: Whether to show a progress bar, in both passes.

    Returns:
        The last state, and the ys stacked along a new first axis. The ys are None if `step` returns
        None for them, or if there are no steps.

    Raises:
        OptionError: For a bad call, or if a step changes the state's nesting or shapes.
        ReplayError: If a step cannot be taken again as it was, or has a history outside z.

    Example:
        >>> import aca, torch
        >>> rate = torch.tensor(0.5, requires_grad=True)
        >>> z, ys = aca.scan(lambda z, x: (rate * z + x, z), torch.tensor(8.0), torch.ones(3))
        >>> ys.tolist(), z.item()
        ([8.0, 5.0, 3.5], 2.75)
        >>> z.backward()
        >>> rate.grad  # 24·rate² + 2·rate + 1
        tensor(8.)
    """
    if not callable(step):
        raise bad_value("step", step, "callable as step(z, x)")
    options = Options(checkpoints=checkpoints, memory_budget=memory_budget, progress=progress)
    field = StepField(step, z0, xs)
    if not field.steps:
        return z0, None
    stats = Stats(checkpoints=None if checkpoints is None else int(checkpoints))
    loop = partial(_loop, field, options, stats)
    try:
        with watching_for_shards(field, is_taped()) if fsdp_may_be_active() else nullcontext():
            if is_taped():
                results = scan_by_checkpoints(field, options, stats, loop)
            else:
                results = loop(lambda n, z: field.evaluate(float(n), z), None)
    except RuntimeError as error:
        advise_in_forward(error, stats, options)
        raise
    members = len(field.z0)
    field.z0 = []  # the backward pass holds the field, and must not hold the start through it
    if transforms_active() and any(map(has_graph, results)):
        for name in changed(options, "checkpoints", "memory_budget"):
            raise OptionError(
                f"{name} cannot be combined with reverse mode under torch.func, which keeps every "
                "step's graph. Use backward()."
            )
    return field.nest_state(results[:members]), field.nest_ys(results[members:])


def _loop(
    field: StepField,
    options: Options,
    stats: Stats,
    take_step: Callable[[int, State], State],
    first: State | None,
) -> State:
    """The last state, and the tables of ys. `first` has the first step's results, if it is done."""
    z = field.z0
    ys = Rows(field.steps)
    with time_bar("forward", 0, field.steps) if options.progress else nullcontext() as show:
        for n in range(field.steps):
            results = first or take_step(n, z)
            first = None
            ys.append(results[len(z) :])
            z = results[: len(z)]
            stats.accepted += 1
            if show is not None:
                show(n + 1)
    return [*z, *ys.stacked()]
