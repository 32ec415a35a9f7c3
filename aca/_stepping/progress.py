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
    if math.isfinite(span):
        total = span
        bar_format = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"
    else:
        total = None
        bar_format = "{desc} [{elapsed}{postfix}]"
    with tqdm(desc=label, total=total, bar_format=bar_format) as bar:

        def show(t: float) -> None:
            bar.set_postfix_str(f"t={t:.6g}", refresh=False)
            bar.n = abs(t - start)
            bar.update(0)

        yield show
