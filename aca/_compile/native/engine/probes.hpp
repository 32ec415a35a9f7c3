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

// Which of the `rough` lanes may have a jump or a steep transition along their step's chord. Python
// then looks at those steps itself. See `find_jump` in `_stepping/bisection.py`. Adds its
// evaluations to `probes`.
inline Mask may_jump(Evaluation& field, const Constants& p, const Tolerance& tolerance,
                     const Interval& interval, const State& z0, const State& z1, Mask rough,
                     Count& probes) {
  State start = z0, end = z1, middle, at_start, at_end, at_middle;
  Lanes first_time = interval.first, last_time = interval.last, first_bend{};
  field.run(p, first_time, start, at_start);
  field.run(p, last_time, end, at_end);
  probes += 2;
  Lanes moved{}, speed{};  // in units of the tolerance
  for (int i = 0; i < kStates; ++i) {
    const Lanes unit = tolerance.allowed(i, z0, z1);
    moved = larger(moved, magnitude(z1[i] - z0[i]) / unit);
    speed = larger(speed, larger(magnitude(at_start[i]), magnitude(at_end[i])) / unit);
  }
  const Mask is_moving = both(rough, moved > splat(kLeastMoved));
  const Lanes most_bend = smaller(splat(kSteepest) * moved, splat(kMostBend)) * speed;
  for (int round = 0; round < kBisections && any(rough); ++round, ++probes) {
    for (int i = 0; i < kStates; ++i) middle[i] = (start[i] + end[i]) / splat(2);
    const Lanes time = (first_time + last_time) / splat(2);
    field.run(p, time, middle, at_middle);
    Lanes bend{}, lead{};  // `lead` is positive if the first half has the larger change
    for (int i = 0; i < kStates; ++i) {
      const Lanes first = at_middle[i] - at_start[i], second = at_end[i] - at_middle[i];
      const Lanes own = magnitude(second - first) / tolerance.allowed(i, z0, z1);
      lead = choose(own > bend, magnitude(first) - magnitude(second), lead);
      bend = larger(own, bend);
    }
    if (round == 0) first_bend = bend;
    lead = choose(bend == bend, lead, bend);  // at NaN, the ends stay as they are
    rough = both(rough, either(bend != bend, bend > splat(kLeftOfJump) * first_bend));
    end.take_where(lead > 0, middle);
    at_end.take_where(lead > 0, at_middle);
    last_time = choose(lead > 0, time, last_time);
    start.take_where(lead <= 0, middle);
    at_start.take_where(lead <= 0, at_middle);
    first_time = choose(lead <= 0, time, first_time);
  }
  return either(rough, both(is_moving, first_bend > most_bend));
}
