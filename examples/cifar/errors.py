"""The failures that the commands report in one line, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import aca


class RunError(Exception):
    """A problem with the flags, the data or the run's folder. The message says what to change."""


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except (RunError, aca.OptionError, aca.SolveError) as error:
        raise SystemExit(f"error: {error}") from error
