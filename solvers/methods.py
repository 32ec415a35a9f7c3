"""The named methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial

import numpy as np

from aca.solvers.adams import Adams
from aca.solvers.chebyshev import Chebyshev
from aca.solvers.dop853 import DOP853
from aca.solvers.implicit import collocation, stiffly_accurate
from aca.solvers.leapfrog import Leapfrog
from aca.solvers.rosenbrock import Rosenbrock
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Stepper
from aca.solvers.tableau import ButcherTableau, with_hermite_interpolant


def _with_quartic(tableau: ButcherTableau, bump: Sequence[float]) -> ButcherTableau:
    """The Hermite cubic plus θ²(1-θ)²·bump, which leaves both ends and their slopes alone."""
    cubic = np.array(with_hermite_interpolant(tableau).b_dense)
    rows = np.vstack([cubic, np.zeros(len(bump))]) + np.outer([0, 1, -2, 1], bump)
    return replace(tableau, b_dense=rows.tolist())


# fmt: off
# Dormand and Prince (1980), with the error weights and the interpolant of Shampine (1986).
_DOPRI5_B = [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0]
_DOPRI5_EMBEDDED = [1951 / 21600, 0, 22642 / 50085, 451 / 720, -12231 / 42400, 649 / 6300, 1 / 60]
_DOPRI5 = _with_quartic(
    ButcherTableau(
        a=[
            [],
            [1 / 5],
            [3 / 40, 9 / 40],
            [44 / 45, -56 / 15, 32 / 9],
            [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
            [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
            _DOPRI5_B,
        ],
        b=_DOPRI5_B,
        c=[0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1],
        b_error=np.subtract(_DOPRI5_B, _DOPRI5_EMBEDDED).tolist(),
    ),
    [-12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072,
     701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423],
)

# Tsitouras (2011).
_TSIT5_B = [0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742,
            -3.290069515436081, 2.324710524099774, 0]
_TSIT5 = _with_quartic(
    ButcherTableau(
        a=[
            [],
            [0.161],
            [-0.008480655492356989, 0.335480655492357],
            [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
            [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
            [5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
             -0.02826905039406838],
            _TSIT5_B,
        ],
        b=_TSIT5_B,
        b_error=[0.00178001105222577714, 0.0008164344596567469, -0.007880878010261995,
                 0.1447110071732629, -0.5823571654525552, 0.45808210592918697, -1 / 66],
    ),
    [-1.0530884977290216, 0.1017, 2.490627285651252793, -16.54810288924490272,
     47.37952196281928122, -34.87065786149660974, 2.5],
)
# fmt: on

_MIDPOINT = ButcherTableau([[], [1 / 2]], [0, 1])
_HEUN = ButcherTableau([[], [1]], [1 / 2, 1 / 2])

TABLEAUX = {
    "euler": ButcherTableau([[]], [1]),
    "midpoint": _MIDPOINT,
    "heun2": _HEUN,
    "heun3": ButcherTableau([[], [1 / 3], [0, 2 / 3]], [1 / 4, 0, 3 / 4]),
    "rk38": ButcherTableau([[], [1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8]),
    "rk4": ButcherTableau([[], [1 / 2], [0, 1 / 2], [0, 0, 1]], [1 / 6, 1 / 3, 1 / 3, 1 / 6]),
    "heun_euler": replace(_HEUN, b_error=[-1 / 2, 1 / 2]),
    "fehlberg2": ButcherTableau(
        a=[[], [1 / 2], [1 / 256, 255 / 256]],
        b=[1 / 512, 255 / 256, 1 / 512],
        b_error=[-1 / 512, 0, 1 / 512],
    ),
    "bosh3": ButcherTableau(
        a=[[], [1 / 2], [0, 3 / 4], [2 / 9, 1 / 3, 4 / 9]],
        b=[2 / 9, 1 / 3, 4 / 9, 0],
        b_error=[-5 / 72, 1 / 12, 1 / 9, -1 / 8],
    ),
    "dopri5": _DOPRI5,
    "tsit5": _TSIT5,
    "dopri8": DOP853,
}

_D = 1 - 0.5**0.5  # the diagonal that makes "sdirk2" and "trbdf2" L-stable

STEPPERS: dict[str, Callable[[], Stepper]] = {
    **{name: partial(RungeKutta, tableau) for name, tableau in TABLEAUX.items()},
    # An adaptive leapfrog step's error is half its distance from the line z + h·v, as in MALI.
    "alf": partial(Leapfrog, replace(_MIDPOINT, b_error=[-1 / 2, 1 / 2])),
    "alf_fixed": partial(Leapfrog, _MIDPOINT),
    "rodas5p": Rosenbrock,
    "rkc": Chebyshev,
    "explicit_adams": lambda: Adams(RungeKutta(TABLEAUX["rk38"])),
    "implicit_adams": lambda: Adams(RungeKutta(TABLEAUX["rk38"]), max_iters=4),
    "implicit_euler": partial(collocation, 1),
    "implicit_midpoint": partial(collocation, 1 / 2),
    "trapezoid": partial(collocation, 0, 1),
    "radauiia3": partial(collocation, 1 / 3, 1),
    "radauiia5": partial(collocation, (4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1),
    "gl4": partial(collocation, 1 / 2 - 3**0.5 / 6, 1 / 2 + 3**0.5 / 6),
    "gl6": partial(collocation, 1 / 2 - 15**0.5 / 10, 1 / 2, 1 / 2 + 15**0.5 / 10),
    "sdirk2": partial(stiffly_accurate, [_D, 0], [1 - _D, _D]),
    "trbdf2": partial(stiffly_accurate, [0, 0, 0], [_D, _D, 0], [(1 - _D) / 2, (1 - _D) / 2, _D]),
}
"""Each is made at its first use, since checking a tableau's order conditions takes time."""

_ALIASES = {
    "fixed_adams": "implicit_adams",
    "rk2": "midpoint",
    "rk12": "heun_euler",
    "adaptive_heun": "heun_euler",
    "rk23": "bosh3",
    "rk45": "dopri5",
    "dop853": "dopri8",
    "sym12async": "alf",
    "fixedstep_sym12async": "alf_fixed",
}

NAMES = (*STEPPERS, *_ALIASES)


@cache
def named_stepper(name: str) -> Stepper:
    """The stepper for one of `NAMES`."""
    return named_stepper(_ALIASES[name]) if name in _ALIASES else STEPPERS[name]()


@lru_cache(maxsize=64)
def tableau_stepper(tableau: ButcherTableau) -> RungeKutta:
    return RungeKutta(tableau)
