// What Python hands to the engine, and what it gets back. `call.py` has the same layouts.
//
// Times are signed: each is the true time multiplied by its sample's direction, so they increase.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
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
  bool has(Count sample, double t) const { return at(sample, count_before(sample, t)) == t; }
  Count count_before(Count sample, double t) const {
    Count low = 0;
    for (Count high = width; low < high;) {
      const Count middle = (low + high) / 2;
      at(sample, middle) < t ? low = middle + 1 : high = middle;
    }
    return low;
  }
};

// All zero if the field has no input.
struct InputGuard {
  double vanishing_error, vanishing_change;
  double steps_at_rest, steps_in_motion, samples_at_rest, samples_in_motion;
};

// The calls of `on_jump`. Without any, the table of times has no columns.
struct Resets {
  TimeTable times;
  const Count* variants;  // one for each of those times
  const Count* places;    // for each variant and parameter, its place in `shared`
  const Count* own_slots;
  Count own_count;
  const Real* shared;
  const Real* own;  // indexed by variant, sample and own parameter
};

// The parameters that change from one interval between stops to the next. See `signals.py`.
struct Inputs {
  const Real* table;  // a row for each interval
  Count width;
  const Count* slots;
  Count count;
  const Count* columns;  // for each sample and slot

  // Where in the table the j-th of them is, for the interval that ends at this stop.
  Count place(Count sample, Count stop, Count j) const {
    return stop * width + columns[sample * count + j];
  }
  void load(Constants& p, int l, Count sample, Count stop) const {
    for (Count j = 0; j < count; ++j) set_lane(p.at[slots[j]], l, table[place(sample, stop, j)]);
  }
};

struct Problem {
  StepLimits limits;
  TimeTable stops, jumps, outputs;
  Resets resets;
  Inputs inputs;
  const Span* spans;
  InputGuard guard;
  double time_eps;
  double rtol, eps, step_limit;  // see `ErrorControl`
  Count samples, neval_max, is_adaptive, minds_peaks, stops_at_nan, is_checked, is_small;
  Count seeks_jumps, examines_all, has_default_rtol, asks_for_accuracy;
  const Count* groups;  // for each parameter: the watched gradient that it is part of, or -1
  Count group_count;
  const Count* own_slots;  // the parameters that differ between samples
  Count own_count;
  Count attempts_per_poll;

  const Real *z0, *rtols, *atols;  // a row for each sample
  const Real *shared, *own;
  const Count* order;  // of the samples in the blocks of lanes; null for their own order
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
    const Count position = first + l < samples ? first + l : samples - 1;
    return order ? order[position] : position;
  }
};

enum Failure { kNone, kStalled, kNotFinite, kTooManyEvaluations = 7 };

// How one sample's forward pass went. `h` and `error` are those of its last attempt.
struct Outcome {
  double t, h, error;
  Count evaluations;
  std::uint32_t failure, accepted, rejected, jacobians, outputs, probes, chords, unused;
};

// What the forward pass notes of one sample as it goes.
struct Notes {
  std::vector<double> times;        // at which each step begins, and then the last time
  std::vector<double> chords;       // of steps that may hold a jump: the state and time at each end
  std::vector<Real> states;         // the input of each step
  std::vector<Real> before_resets;  // the input of each reset

  void clear() { times.clear(), chords.clear(), states.clear(), before_resets.clear(); }
};

// The same in one block of just that size, since a batch may have millions of them.
class Path {
 public:
  void keep(const Notes& notes) {
    times_ = static_cast<Count>(notes.times.size());
    chords_ = static_cast<Count>(notes.chords.size());
    const std::size_t reals = notes.states.size() + notes.before_resets.size();
    block_.reset(new std::byte[(times_ + chords_) * sizeof(double) + reals * sizeof(Real)]);
    std::byte* next = block_.get();
    const auto append = [&](const auto& values) {
      const std::size_t bytes = values.size() * sizeof(values[0]);
      if (bytes) std::memcpy(next, values.data(), bytes);
      next += bytes;
    };
    append(notes.times), append(notes.chords), append(notes.states), append(notes.before_resets);
  }

  Count steps() const { return times_ - 1; }
  const double* times() const { return reinterpret_cast<const double*>(block_.get()); }
  const double* chords() const { return times() + times_; }
  const Real* state(Count step) const {
    return reinterpret_cast<const Real*>(chords() + chords_) + step * kStates;
  }
  const Real* before_reset(Count number) const { return state(steps() + number); }

 private:
  std::unique_ptr<std::byte[]> block_;
  Count times_ = 0, chords_ = 0;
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
