"""A solve as a layer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch import nn
from torch.fx import Proxy
from typing_extensions import Unpack

from aca._api import solve
from aca._errors import bad_value
from aca._field.state import Nest, flatten, is_too_deep
from aca._options import (
    DEFAULTS,
    FORMAT_1_TOLERANCES,
    Options,
    OptionsLike,
    Overrides,
    changed,
    merge,
)
from aca._stats import Stats
from aca._torch.transforms import untraced

_FORMAT = 2


class ODEBlock(nn.Module):
    """A layer that solves dz/dt = func(t, z, *args), starting from its input.

    An option that is a parameter or a module, such as a learned `t1` or `event`, is registered
    under the option's name; those directly in `args`, under `args`. A block can be pickled and
    deep-copied if its `func` and options can.

    Args:
        func: The field, which returns dz/dt shaped like `z`. A module is registered as `func`.
        options: A mapping or an `aca.Options`, which describes each key.
        **overrides: Options that take precedence over `options`.

    Attributes:
        func: The field.
        options: The block's `aca.Options`. Assign to it to replace them all, or set one, as in
            `block.rtol = 1e-3`.
        stats: The `Solution.stats` of the latest call, or None before the first.

    Raises:
        OptionError: If `func` is not callable, or an option is not allowed.

    Example:
        >>> import aca, torch
        >>> class Field(torch.nn.Linear):
        ...     def forward(self, t, z):
        ...         return super().forward(z).tanh()
        >>> block = aca.ODEBlock(Field(4, 4), method="rk4", h=0.25)
        >>> block(torch.randn(8, 4)).shape
        torch.Size([8, 4])
        >>> list(block.state_dict()), block.stats.accepted
        (['func.weight', 'func.bias'], 4)
    """

    def __init__(
        self, func: Callable[..., Nest], options: OptionsLike = None, **overrides: Unpack[Overrides]
    ) -> None:
        super().__init__()
        if not callable(func):
            raise bad_value("func", func, "callable as func(t, z)")
        self.func = func
        self.stats: Stats | None = None
        self._plain_options: dict[str, object] = {}
        self._learned_options: list[str] = []
        _replace_options(self, merge(options, overrides))

    @property
    def options(self) -> Options:
        """The options that a call starts from.

        Assign a mapping or an `aca.Options` to replace them all. Options that it leaves out go back
        to their defaults, and parameters and modules among the options are registered afresh.

        Example:
            >>> import aca, dataclasses
            >>> block = aca.ODEBlock(lambda t, z: -z, method="tsit5")
            >>> block.options = dataclasses.replace(block.options, rtol=1e-7)
            >>> block
            ODEBlock(method='tsit5', rtol=1e-07)
        """
        return Options(**self._given())

    @options.setter
    def options(self, options: OptionsLike) -> None:
        _replace_options(self, merge(options, {}))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in DEFAULTS and _means_option(self, name, sys._getframe(1)):
            _replace_options(self, merge(self._given(), {name: value}))  # type: ignore[arg-type]
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        # A subclass may have attributes of its own by these names.
        plain = vars(self).get("_plain_options", {}) if type(self) is ODEBlock else {}
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in plain:
                return plain[name]
            raise

    @untraced
    def forward(self, z0: Nest, *extra: object, **overrides: Unpack[Overrides]) -> Nest:
        """Solve from `z0`, and put the solve's counts in `stats`.

        Args:
            z0: The state at `t0`: a tensor, or any nest of tuples, lists and dicts of tensors.
            *extra: Passed on to `func`, in place of the option `args`.
            **overrides: Options that take precedence over the block's, for this call only.

        Returns:
            The final state, shaped like `z0`. With `t_eval`, a member of shape S gives shape
            (len(t_eval), *S).

        Raises:
            OptionError: For a bad call.
            SolveError: If the forward pass cannot reach the end.
            ReplayError: Mostly from the backward pass, if it cannot reproduce the forward pass.

        Example:
            >>> import aca, torch
            >>> block = aca.ODEBlock(lambda t, z, rate: rate * z, method="euler", h=0.5)
            >>> block(torch.tensor(1.0), 2.0, t_eval=[0.5, 1])
            tensor([2., 4.])
        """
        members = [] if is_too_deep(z0) else flatten(z0)  # the solve refuses such a z0
        for member in members:
            if isinstance(member, Proxy):  # `torch.fx` is tracing, and cannot follow a solve
                tracer: Any = member.tracer
                path = tracer.path_of_module(self)
                return tracer.create_proxy("call_module", path, (z0, *extra), overrides)
        if extra:
            if overrides.get("args") is not None:
                raise bad_value("args", overrides["args"], "given by position or by name, not both")
            overrides["args"] = extra
        solution = solve(self.func, z0, self._given(), **overrides)
        self.stats = solution.stats
        return solution.z

    def extra_repr(self) -> str:
        simple = (int, float, str)
        options = self._plain_options.items()
        shown = [f"{name}={value!r}" for name, value in options if isinstance(value, simple)]
        return ", ".join(shown)

    def __getstate__(self) -> dict[str, object]:
        # Only built-in types and public names are stored, so that later releases can read it.
        return {**super().__getstate__(), "stats": None, "format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] == 1:  # it left out the tolerances that were the defaults then
            options = {**FORMAT_1_TOLERANCES, **state["_plain_options"]}
            state = {**state, "_plain_options": options}
        elif state["format"] != _FORMAT:
            raise ValueError(f"This ODEBlock has format {state['format']}; it needs a newer aca.")
        super().__setstate__({name: value for name, value in state.items() if name != "format"})

    def _given(self) -> dict[str, Any]:
        # Read afresh each time: `functional_call` and `DataParallel` replace what is registered.
        learned = {name: getattr(self, name) for name in self._learned_options}
        if "args" in learned:
            learned["args"] = tuple(learned["args"])
        return {**self._plain_options, **learned}


def _replace_options(block: ODEBlock, options: Options) -> None:
    """Register the options that are parameters or modules, and hold the others in a dict."""
    given = {name: getattr(options, name) for name in changed(options, *DEFAULTS)}
    if any(map(_is_learned, options.args)):
        given["args"] = _registered(options.args)
    learned = {name: value for name, value in given.items() if _is_learned(value)}
    for name in block._learned_options:
        if name not in learned:
            delattr(block, name)
    block._plain_options = {name: value for name, value in given.items() if name not in learned}
    block._learned_options = list(learned)
    for name, value in learned.items():
        setattr(block, name, value)


def _means_option(block: ODEBlock, name: str, caller: FrameType) -> bool:
    """Whether `caller`, in setting this attribute, seems to expect a change in the block's solves.

    A learned option is read from its attribute, and a subclass may have attributes of its own.
    """
    by_torch = caller.f_globals.get("__name__", "").partition(".")[0] == "torch"
    if by_torch or name in vars(block).get("_learned_options", ()):
        return False
    if type(block) is ODEBlock:
        return True
    by_own_method = caller.f_locals.get("self") is block
    return not (by_own_method or name in vars(block) or hasattr(type(block), name))


def _is_learned(value: object) -> bool:
    return isinstance(value, nn.Parameter | nn.Module)


def _registered(args: Sequence[object]) -> nn.ParameterList:
    """`args` as a module, in which their parameters and modules are registered."""
    holder = nn.ParameterList([None] * len(args))
    for index, item in enumerate(args):
        setattr(holder, str(index), item)  # indexing would turn a plain tensor into a parameter
    return holder
