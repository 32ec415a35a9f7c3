// What Python hands to the engine, and what it gets back. `call.py` has the same layouts.
//
// Times are signed: each is the true time multiplied by its sample's direction, so they increase.
#pragma once

#include <vector>

#include "lanes.hpp"

using Count = std::int64_t;

struct StepLimits {
  double safety, min_step, max_step, most_growth, most_shrinkage;
};

// One sample's times. A first step or a spacing of zero means that there is none.
struct Span {
  double direction, start, end, first_step, spacing;
};

// A row of times for each sample, in order, and padded with infinity.
struct TimeTable {
  const double* times;
  Count width;

  double at(Count sample, Count i) const {
    return i < width ? times[sample * width + i] : kInfinity;
  }
  bool has(Count sample, double t) const {
    Count low = 0;
    for (Count high = width; low < high;) {
      const Count middle = (low + high) / 2;
      at(sample, middle) < t ? low = middle + 1 : high = middle;
    }
    return at(sample, low) == t;
  }
};

// All zero if the field has no input.
struct InputGuard {
  double vanishing_error, vanishing_change;
  double steps_at_rest, steps_in_motion, samples_at_rest, samples_in_motion;
};

struct Problem {
  StepLimits limits;
  TimeTable stops, jumps, outputs;
  const Span* spans;
  InputGuard guard;
  double time_eps;
  double rtol, eps, step_limit;  // see `ErrorControl`
  Count samples, neval_max, is_adaptive, minds_peaks, stops_at_nan, is_checked, is_small;
  Count seeks_jumps, examines_all;
  const Count* groups;  // for each parameter: the watched gradient that it is part of, or -1
  Count group_count;
  const Count* own_slots;  // the parameters that differ between samples
  Count own_count;
  Count attempts_per_poll;

  const Real *z0, *rtols, *atols;  // a row for each sample
  const Real *shared, *own;
  int (*should_stop)();

  void load_parameters(Constants& p, Count first) const {
    p.shared = shared;
    for (int i = 0; i < kParameters; ++i) p[i] = splat(shared[i]);
    for (int l = 0; l < kLanes; ++l) {
      const Real* row = own + sample_in(first, l) * own_count;
      for (Count j = 0; j < own_count; ++j) set_lane(p.at[own_slots[j]], l, row[j]);
    }
  }
  void load_states(State& z, const Real* rows, Count first) const {
    for (int l = 0; l < kLanes; ++l) z.load_lane(l, rows + sample_in(first, l) * kStates);
  }
  // Spare lanes idle on a copy of the last sample.
  Count sample_in(Count first, int l) const {
    return first + l < samples ? first + l : samples - 1;
  }
};

enum Failure { kNone, kStalled, kNotFinite, kTooManyEvaluations = 7 };

// How one sample's pass went. `h` and `error` are those of its last attempt.
struct Outcome {
  double failure, t, h, error, accepted, rejected, evaluations, jacobians, outputs, refined;
  double probes, chords;
};

// The checkpoints of one sample: the time and the input of each step, and then the last time.
struct Path {
  std::vector<double> times;
  std::vector<Real> states;
  std::vector<double> chords;  // of steps that may hold a jump: the state and time at each end
};

struct Interrupted {};

// Asks Python now and then whether the user has pressed Ctrl-C.
class Poll {
 public:
  void operator()(const Problem& problem) {
    if (++attempts_ % problem.attempts_per_poll == 0 && problem.should_stop()) throw Interrupted{};
  }

 private:
  Count attempts_ = 0;
};
