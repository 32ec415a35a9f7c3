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

// A point on a step's chord, and the field's slope there.
struct ChordPoint {
  Lanes t;
  State z, slope;

  void take_where(Mask mask, const ChordPoint& other) {
    t = choose(mask, other.t, t);
    z.take_where(mask, other.z);
    slope.take_where(mask, other.slope);
  }
};

// Whether all of a transition lies between two points, once each is moved outwards by the share
// `margin` of their distance. See `holds_transition` in `_stepping/bisection.py`.
inline Mask holds_transition(Evaluation& field, const Constants& p, const ChordPoint& start,
                             const ChordPoint& end, double margin, Count& probes) {
  State z, slopes[4];
  for (int k = 0; k < 4; ++k) {
    const Lanes share = splat((k - 1) * (1 + 2 * margin) - margin);
    for (int i = 0; i < kStates; ++i) z[i] = start.z[i] + share * (end.z[i] - start.z[i]);
    field.run(p, start.t, z, slopes[k]);
    ++probes;
  }
  Lanes is_found{};
  for (int i = 0; i < kStates; ++i) {
    const auto change = [&](int k) { return magnitude(slopes[k + 1][i] - slopes[k][i]); };
    const Mask is_inside = larger(change(0), change(2)) < splat(kLeftOutside) * change(1);
    is_found = choose(is_inside, splat(1), is_found);
  }
  return is_found != 0;
}

// Which of the `examined` lanes may have a jump or a narrow transition along their step's chord,
// and which of the `rough` ones a steep transition. Python then looks at those steps itself. See
// `search_chord` in `_stepping/bisection.py`. Adds its evaluations to `probes`.
inline Mask may_jump(const Problem& problem, Evaluation& field, const Constants& p,
                     const Tolerance& tolerance, const Interval& interval, const State& z0,
                     const State& z1, Mask examined, Mask rough, Count& probes) {
  const auto evaluate = [&](ChordPoint& point) {
    field.run(p, point.t, point.z, point.slope);
    ++probes;
  };
  const auto set_between = [&](ChordPoint& point, const ChordPoint& a, const ChordPoint& b) {
    point.t = (a.t + b.t) / splat(2);
    for (int i = 0; i < kStates; ++i) point.z[i] = (a.z[i] + b.z[i]) / splat(2);
    evaluate(point);
  };
  // In units of the tolerance.
  const auto bend = [&](int i, const ChordPoint& a, const ChordPoint& b, const ChordPoint& c) {
    const Lanes difference = (c.slope[i] - b.slope[i]) - (b.slope[i] - a.slope[i]);
    return magnitude(difference) / tolerance.allowed(i, z0, z1);
  };

  ChordPoint start{interval.first, z0, {}}, end{interval.last, z1, {}}, middle, early, late;
  evaluate(start);
  evaluate(end);
  set_between(middle, start, end);
  State least_bend;  // infinite once an element has been cleared
  Lanes moved{}, speed{}, first_bend{}, is_open{};
  for (int i = 0; i < kStates; ++i) {
    const Lanes unit = tolerance.allowed(i, z0, z1);
    const Lanes first = magnitude(start.slope[i]) / unit, last = magnitude(end.slope[i]) / unit;
    const Lanes own = bend(i, start, middle, end);
    const Lanes least = larger(splat(kLeftOfJump) * own, splat(kLeastJump) * smaller(first, last));
    const Mask is_suspect = both(examined, own > least);
    least_bend[i] = choose(is_suspect, least, splat(kInfinity));
    is_open = choose(is_suspect, splat(1), is_open);
    moved = larger(moved, magnitude(z1[i] - z0[i]) / unit);
    speed = larger(speed, larger(first, last));
    first_bend = larger(own, first_bend);
  }
  const Lanes most_bend = smaller(splat(kSteepest) * moved, splat(kMostBend)) * speed;
  const Mask is_steep = both(both(rough, moved > splat(kLeastMoved)), first_bend > most_bend);

  Lanes is_on_jump{};  // a point exactly on the jump may give 0 / 0, which Python must judge
  const ChordPoint first_start = start, first_end = end;
  Lanes is_narrow{}, has_transition{};
  for (int round = 0; round < kBisections && any(is_open != 0); ++round) {
    if (problem.asks_for_accuracy && round > 0 && round % static_cast<int>(kNarrowHalvings) == 0) {
      const Mask is_found = holds_transition(field, p, start, end, 0.5, probes);
      is_narrow = larger(is_narrow, is_open);
      has_transition = larger(has_transition, only(is_found, is_open));
    }
    set_between(early, start, middle);
    set_between(late, middle, end);
    Lanes largest{}, lead{};  // `lead` is positive if the early half has the largest bend
    for (int i = 0; i < kStates; ++i) {
      const Lanes first = bend(i, start, early, middle), second = bend(i, middle, late, end);
      const Lanes own = larger(first, second), both_halves = first + second;
      const Mask is_across = bend(i, early, middle, late) > least_bend[i];
      if (round < kNarrowHalvings) is_narrow = choose(is_across, splat(1), is_narrow);
      const Mask leads = own > larger(largest, least_bend[i]);
      lead = choose(leads, first - second, lead);
      largest = choose(leads, own, largest);
      const Mask is_undefined = both(least_bend[i] < splat(kInfinity), both_halves != both_halves);
      is_on_jump = choose(is_undefined, splat(1), is_on_jump);
    }
    start.take_where(lead <= 0, middle);
    end.take_where(lead > 0, middle);
    middle = late;
    middle.take_where(lead > 0, early);
    is_open = Lanes{};
    for (int i = 0; i < kStates; ++i) {
      const Mask is_suspect = bend(i, start, middle, end) > least_bend[i];
      least_bend[i] = choose(is_suspect, least_bend[i], splat(kInfinity));
      is_open = choose(is_suspect, splat(1), is_open);
    }
  }
  if (const Mask is_due = either(rough, is_narrow != 0); problem.asks_for_accuracy && any(is_due)) {
    const Mask is_found = holds_transition(field, p, first_start, first_end, 0, probes);
    has_transition = choose(both(is_due, is_found), splat(1), has_transition);
  }
  const Mask is_reported = is_open + is_on_jump + has_transition != 0;
  return problem.has_default_rtol ? either(is_steep, is_reported) : is_reported;
}
