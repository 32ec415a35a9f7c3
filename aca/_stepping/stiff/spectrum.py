"""The spectral radius of the field's Jacobian, by a power iteration on differences of slopes."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._errors import Interrupted, SolveError
from aca.solvers.algebra import State, as_float, from_vector, noise_like, to_vector
from aca.solvers.stepper import Interval, VectorField

_SAFETY = 1.2
_SETTLED = 0.01  # the relative change of the estimate at which the iteration ends
_LEAST_FIRST_ROUNDS = 5
_MOST_ROUNDS = 30
_FRESH_SHARE = 0.01  # of a vector with every mode, in case another mode has become the fastest
_HARMLESS_RATE = 0.3  # |h|·ρ, so far inside the fewest stages' range that an old estimate will do
_OLDEST = 20  # steps
_MOST_RATE = 6.5e7  # |h|·ρ, which takes 10,000 stages
_MOST_TURNING = 900  # radians over the whole solve


class PowerIteration:
    """Serves one solve. Each estimate starts from the last, and so mostly costs one evaluation."""

    _modes: Tensor
    """Noise that holds every mode. A little of it is mixed into each later estimate."""

    def __init__(self, span: float, is_adaptive: bool) -> None:
        self._span = span
        self._is_adaptive = is_adaptive
        self._vector: Tensor | None = None
        self._radius = 0.0
        self._frequency = 0.0
        """The imaginary part of the fastest eigenvalue, if that is an oscillation's."""
        self._time = math.nan
        """Where the last attempt began."""
        self._age = 0
        """How many attempts ago the estimate was made."""

    @torch.no_grad()
    def __call__(self, field: VectorField, interval: Interval, z: State, slope: State) -> float:
        """|h|·ρ for the step from `z`, where ρ is the spectral radius, with a margin of safety."""
        t = as_float(interval.start)
        h = abs(as_float(interval.h))
        # After a rejected attempt, look harder: the estimate may have been too low.
        least_rounds = _LEAST_FIRST_ROUNDS if self._vector is None or t == self._time else 1
        self._time = t
        self._age += 1
        # Without error control, nothing would reject a step whose estimate is too old.
        may_wait = self._is_adaptive and least_rounds == 1 and self._age <= _OLDEST
        if not may_wait or h * self._radius > _HARMLESS_RATE:
            point = [x.detach() for x in z]
            self._iterate(field, as_float(interval.first), point, to_vector(slope), least_rounds)
            self._age = 0
        # Error control copes with a slow oscillation, by short steps. Fixed steps cannot.
        if self._is_adaptive:
            oscillates = self._frequency * self._span > _MOST_TURNING
        else:
            oscillates = self._frequency * h > 1
        if oscillates:
            raise Interrupted(
                SolveError,
                f"func oscillates at {self._frequency:.3g} radians per unit of time, and 'rkc' is "
                "stable only for a spectrum near the negative real axis",
                "Use 'dopri5', or 'rodas5p' if the system is small and stiff.",
            )
        if h * self._radius > _MOST_RATE:
            raise Interrupted(
                SolveError,
                f"func has a spectral radius of {self._radius:.3g}, for which 'rkc' needs more "
                "than 10,000 stages in this step",
                "Use 'rodas5p', or limit the steps with max_step.",
            )
        return _SAFETY * h * self._radius

    def _iterate(
        self, field: VectorField, t: float, z: State, slope: Tensor, least_rounds: int
    ) -> None:
        """Update the estimate, by repeating v ← (f(z + ε·v) - f(z)) / ε and normalising v."""
        point = to_vector(z)
        if not len(point):
            return
        eps = max(torch.finfo(x.dtype).eps for x in z)
        size = vector_norm(point)
        nudge = math.sqrt(eps) * torch.where(size > 0, size, 1.0)
        if self._vector is None:
            (noise,) = noise_like([point])
            vector = noise / vector_norm(noise)
            # Drawing it again would cost more than a stage. Noise needs few digits, so save memory.
            self._modes = vector.bfloat16()
        else:
            vector = self._vector.add(self._modes, alpha=_FRESH_SHARE * least_rounds**2)

        trail = [vector / vector_norm(vector)]  # the last three unit vectors
        gains = [self._radius]  # the last two factors by which they grew
        for rounds in range(1, _MOST_ROUNDS + 1):
            nudged = from_vector(torch.addcmul(point, trail[-1], nudge), z)
            image = (to_vector(field(t, nudged)) - slope) / nudge
            gain = float(vector_norm(image))
            if not 0 < gain < math.inf:
                return  # a constant field, or a nudge out of its domain: the last estimate stays
            # For an oscillation the gain alternates between two values.
            is_settled = any(abs(gain - earlier) <= _SETTLED * gain for earlier in gains)
            trail = [*trail[-2:], image / gain]
            gains = [gains[-1], gain]
            if rounds >= least_rounds and is_settled:
                break
        self._vector = trail[-1]
        # After one round, the earlier gain is still the old estimate.
        self._radius = gains[-1] if rounds == 1 else max(gains)
        if len(trail) == 3:
            self._read_oscillation(trail, gains)

    def _read_oscillation(self, trail: list[Tensor], gains: list[float]) -> None:
        """Fit J²v = a·Jv + b·v to the last three vectors. Its roots are the fastest eigenvalues."""
        pairs = ((0, 1), (0, 2), (1, 2))
        c01, c02, c12 = torch.stack([(trail[i] * trail[j]).sum() for i, j in pairs]).tolist()
        self._frequency = 0.0
        if 1 - c01**2 < 1e-3:  # the vectors are parallel, so the eigenvalue is real
            return
        b, a = np.linalg.solve([[1, c01], [c01, 1]], [c02, c12])
        root = np.roots([1, -a * gains[1], -b * gains[0] * gains[1]])[0]
        fits = b * c02 + a * c12 > 0.99
        if fits and abs(root.imag) > 0.5 * abs(root):
            self._frequency = abs(root.imag)
            self._radius = abs(root)
