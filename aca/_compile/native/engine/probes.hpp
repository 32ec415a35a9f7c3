// Evaluations that only look at the field, inside a step that has been taken.
#pragma once

#include "step.hpp"

// For each lane, the first k for which the defect is too large at the fraction k / `pieces` of the
// step, or else `pieces`. See `_stepping/sampling.py`.
inline Lanes first_missed(Evaluation& field, const Constants& p, const Tolerance& tolerance,
                          const Interval& interval, const Interpolant& interpolant, const State& z1,
                          Lanes pieces) {
  Lanes missed = pieces;
  State z, defect, slope;
  for (int k = 1; any(splat(k) < missed); ++k) {
    const Mask is_due = splat(k) < missed;
    const Lanes theta = only(is_due, splat(k) / pieces);
    z = interpolant.z0;
    defect.clear();
    for (int term = 0; term < kTerms; ++term) {
      Lanes weight{}, rate{};
      for (int l = 0; l < kLanes; ++l) {
        set_lane(weight, l, Interpolant::weight(term, lane(theta, l)));
        set_lane(rate, l, -Interpolant::rate(term, lane(theta, l)));
      }
      z.add(weight, interpolant.terms[term]);
      defect.add(rate, interpolant.terms[term]);
    }
    field.run(p, interval.start + theta * interval.h, z, slope);
    defect.add(interval.h, slope);
    const Lanes effect = only(is_due, tolerance.size(defect, interpolant.z0, z1) / pieces);
    missed = choose(effect > splat(kMostDefect), splat(k), missed);
  }
  return missed;
}
