"""A progress bar over time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm


@contextmanager
def time_bar(label: str, start: float, end: float) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the time reached."""
    span = abs(end - start)
    bounded = math.isfinite(span)
    form = (
        "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"
        if bounded
        else "{desc} [{elapsed}{postfix}]"
    )
    with tqdm(desc=label, total=span if bounded else None, bar_format=form) as bar:

        def show(t: float) -> None:
            bar.set_postfix_str(f"t={t:.6g}", refresh=False)
            bar.n = abs(t - start)
            bar.update(0)

        yield show
