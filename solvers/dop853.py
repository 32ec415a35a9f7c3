"""The coefficients of DOP853: Hairer, Nørsett and Wanner, sections II.5, II.6 and II.10.

Stages 0 to 11 give the solution, stage 12 is f(t1, z1), and the rest serve the interpolant alone.
Rows map a stage to its weight.
"""

from __future__ import annotations

import numpy as np
from numpy.polynomial import Polynomial

from aca.solvers.order import Array
from aca.solvers.tableau import ButcherTableau

_STAGES = 16
_END = 12
_REFINING_TIMES = (0.1, 0.3, 0.7, 0.9)

# fmt: off
_A: list[dict[int, float]] = [
    {},
    {0: 0.05260015195876773},
    {0: 0.0197250569845379, 1: 0.0591751709536137},
    {0: 0.02958758547680685, 2: 0.08876275643042054},
    {0: 0.2413651341592667, 2: -0.8845494793282861, 3: 0.924834003261792},
    {0: 0.037037037037037035, 3: 0.17082860872947386, 4: 0.12546768756682242},
    {0: 0.037109375, 3: 0.17025221101954405, 4: 0.06021653898045596, 5: -0.017578125},
    {0: 0.03709200011850479, 3: 0.17038392571223998, 4: 0.10726203044637328,
     5: -0.015319437748624402, 6: 0.008273789163814023},
    {0: 0.6241109587160757, 3: -3.3608926294469414, 4: -0.868219346841726, 5: 27.59209969944671,
     6: 20.154067550477894, 7: -43.48988418106996},
    {0: 0.47766253643826434, 3: -2.4881146199716677, 4: -0.590290826836843,
     5: 21.230051448181193, 6: 15.279233632882423, 7: -33.28821096898486,
     8: -0.020331201708508627},
    {0: -0.9371424300859873, 3: 5.186372428844064, 4: 1.0914373489967295, 5: -8.149787010746927,
     6: -18.52006565999696, 7: 22.739487099350505, 8: 2.4936055526796523, 9: -3.0467644718982196},
    {0: 2.273310147516538, 3: -10.53449546673725, 4: -2.0008720582248625, 5: -17.9589318631188,
     6: 27.94888452941996, 7: -2.8589982771350235, 8: -8.87285693353063, 9: 12.360567175794303,
     10: 0.6433927460157636},
    {0: 0.054293734116568765, 5: 4.450312892752409, 6: 1.8915178993145003, 7: -5.801203960010585,
     8: 0.3111643669578199, 9: -0.1521609496625161, 10: 0.20136540080403034,
     11: 0.04471061572777259},
    {0: 0.056167502283047954, 6: 0.25350021021662483, 7: -0.2462390374708025,
     8: -0.12419142326381637, 9: 0.15329179827876568, 10: 0.00820105229563469,
     11: 0.007567897660545699, 12: -0.008298},
    {0: 0.03183464816350214, 5: 0.028300909672366776, 6: 0.053541988307438566,
     7: -0.05492374857139099, 10: -0.00010834732869724932, 11: 0.0003825710908356584,
     12: -0.00034046500868740456, 13: 0.1413124436746325},
    {0: -0.42889630158379194, 5: -4.697621415361164, 6: 7.683421196062599, 7: 4.06898981839711,
     8: 0.3567271874552811, 12: -0.0013990241651590145, 13: 2.9475147891527724,
     14: -9.15095847217987},
]
_FIFTH_ORDER_ERROR = (
    {0: 0.01312004499419488, 5: -1.2251564463762044, 6: -0.4957589496572502,
     7: 1.6643771824549864, 8: -0.35032884874997366, 9: 0.3341791187130175,
     10: 0.08192320648511571, 11: -0.022355307863886294}
)
_THIRD_ORDER_WEIGHTS = {0: 31 / 127, 8: 12675 / 17272, 11: 3 / 136}
_DENSE_CORRECTIONS = [
    {0: -8.428938276109013, 5: 0.5667149535193777, 6: -3.0689499459498917, 7: 2.38466765651207,
     8: 2.117034582445028, 9: -0.871391583777973, 10: 2.2404374302607883, 11: 0.6315787787694688,
     12: -0.08899033645133331, 13: 18.148505520854727, 14: -9.194632392478356,
     15: -4.436036387594894},
    {0: 10.427508642579134, 5: 242.28349177525817, 6: 165.20045171727028, 7: -374.5467547226902,
     8: -22.113666853125306, 9: 7.733432668472264, 10: -30.674084731089398,
     11: -9.332130526430229, 12: 15.697238121770845, 13: -31.139403219565178,
     14: -9.35292435884448, 15: 35.81684148639408},
    {0: 19.985053242002433, 5: -387.0373087493518, 6: -189.17813819516758, 7: 527.8081592054236,
     8: -11.57390253995963, 9: 6.8812326946963, 10: -1.0006050966910838, 11: 0.7777137798053443,
     12: -2.778205752353508, 13: -60.19669523126412, 14: 84.32040550667716, 15: 11.99229113618279},
    {0: -25.69393346270375, 5: -154.18974869023643, 6: -231.5293791760455, 7: 357.6391179106141,
     8: 93.40532418362432, 9: -37.45832313645163, 10: 104.0996495089623, 11: 29.8402934266605,
     12: -43.53345659001114, 13: 96.32455395918828, 14: -39.17726167561544,
     15: -149.72683625798564},
]
# fmt: on


def _full(row: dict[int, float]) -> Array:
    return np.array([row.get(stage, 0.0) for stage in range(_STAGES)])


def _dense_weights(b: Array) -> Array:
    """Expand the book's nested form θ(r0 + (1-θ)(r1 + θ(r2 + ...))) into powers of θ."""
    start = _full({0: 1})
    end = _full({_END: 1})
    nested = [b, start - b, 2 * b - start - end]
    nested += [_full(row) for row in _DENSE_CORRECTIONS]
    weights = np.zeros((len(nested), _STAGES))
    basis = Polynomial([1])
    for depth, row in enumerate(nested):
        basis *= Polynomial([1, -1] if depth % 2 else [0, 1])
        weights[: depth + 1] += np.outer(basis.coef[1:].astype(float), row)
    return weights


def _refined(b: Array, dense: Array) -> tuple[Array, Array]:
    """More stages, which start on the book's interpolant, and the interpolant through their slopes.

    The book's errs up to sixty times as much as the steps do; this one, about three times.
    """
    powers = np.arange(1, len(dense) + 1)
    rows = np.array([theta**powers @ dense for theta in _REFINING_TIMES])
    # The polynomial is to end at z1, and to have the slopes of both ends and of the new stages.
    slopes = [powers * theta ** (powers - 1) for theta in (0.0, 1.0, *_REFINING_TIMES)]
    unit = np.eye(len(b) + len(rows))
    values = [_padded(b), unit[0], unit[_END], *unit[len(b) :]]
    conditions = np.array([np.ones(len(dense)), *slopes])
    return rows, np.linalg.solve(conditions, np.array(values))


def _padded(row: Array) -> list[float]:
    """The row, with a weight of zero for each stage that `_refined` adds."""
    return row.tolist() + [0.0] * len(_REFINING_TIMES)


_B = _full(_A[_END])
_REFINING_ROWS, _DENSE = _refined(_B, _dense_weights(_B))

DOP853 = ButcherTableau(
    a=[_padded(row) for row in (*map(_full, _A), *_REFINING_ROWS)],
    b=_padded(_B),
    b_error=_padded(_full(_FIFTH_ORDER_ERROR)),
    b_error_coarse=_padded(_B - _full(_THIRD_ORDER_WEIGHTS)),
    b_dense=_DENSE.tolist(),
)
