// The forward pass for one block of samples. Each lane has a clock of its own.
#pragma once

#include "probes.hpp"
#include "resets.hpp"

class Forward {
 public:
  // `outputs` is indexed by output time, sample and element.
  Forward(const Problem& problem, Path* paths, bool records, Real* outputs, Outcome* outcomes)
      : problem_(problem),
        paths_(paths),
        records_(records),
        outputs_(outputs),
        outcomes_(outcomes),
        resetter_(problem) {}

  void run(Count first) {
    begin(first);
    if (problem_.is_adaptive) choose_first_steps();
    apply_resets(first);
    while (propose()) {
      poll_(problem_);
      attempt();
      apply_resets(first);
    }
    for (Clock& clock : clocks_) {
      if (!clock.outcome) continue;
      pad_outputs(clock);
      paths_[clock.sample].keep(notes_[&clock - clocks_]);
    }
  }

 private:
  struct Clock {
    Count sample = 0;
    Count stop = 0, reset = 0, output = 0;  // the next of each
    Outcome* outcome = nullptr;             // none in a spare lane
    double t = 0;
    bool is_running = false;
    Proposal proposal{};
    double longest = kInfinity;  // that the guard allows the next attempt
    Controller controller;
    RoughSteps rough_steps;
  };

  void begin(Count first) {
    problem_.load_parameters(p_, first);
    problem_.load_states(stepper_.z0, problem_.z0, first);
    if (problem_.is_adaptive) {
      problem_.load_states(tolerance_.rtol, problem_.rtols, first);
      problem_.load_states(tolerance_.atol, problem_.atols, first);
      tolerance_.minds_peaks = problem_.minds_peaks;
    }
    for (int l = 0; l < kLanes; ++l) {
      Clock& clock = clocks_[l] = {};
      const Span& span = problem_.spans[clock.sample = problem_.sample_in(first, l)];
      clock.t = span.start;
      interval_.set(problem_, clock.sample, l, clock.t, clock.t);
      if (span.start < span.end) load_inputs(clock, l);
      if (first + l >= problem_.samples) continue;
      clock.outcome = &outcomes_[clock.sample];
      clock.outcome->t = clock.t;
      clock.is_running = span.start < span.end;
      notes_[l].clear();
      notes_[l].times.push_back(clock.t);
      while (next_output(clock) <= clock.t)
        stepper_.z0.store_lane(l, output(clock, clock.output++));
    }
    stepper_.evaluations = stepper_.jacobians = 0;
    stepper_.start(p_, interval_.first);
    has_started_ = true;
  }

  void choose_first_steps() {
    const State &z0 = stepper_.z0, &slope = stepper_.slope();
    const Lanes state = tolerance_.size(z0, z0, z0), speed = tolerance_.size(slope, z0, z0);
    double trials[kLanes];
    Lanes h{};
    for (int l = 0; l < kLanes; ++l) {
      const double room = next_stop(clocks_[l]) - clocks_[l].t;
      trials[l] = trial_step(lane(state, l), lane(speed, l), room);
      set_lane(h, l, problem_.spans[clocks_[l].sample].direction * trials[l]);
    }
    State ahead = z0, change;
    ahead.add(h, slope);
    trial_.run(p_, interval_.first + h, ahead, change);
    change.add(splat(-1), slope);
    const Lanes size = tolerance_.size(change, z0, z0);
    for (int l = 0; l < kLanes; ++l) {
      const double given = problem_.spans[clocks_[l].sample].first_step;
      const double room = next_stop(clocks_[l]) - clocks_[l].t;
      const double guess = first_step(trials[l], lane(speed, l), lane(size, l), room);
      clocks_[l].controller = Controller(given > 0 ? given : guess, problem_.limits);
      clocks_[l].controller.limit_next(longest_step(problem_.guard, false, span(clocks_[l])));
      if (l == 0 && given == 0) ++stepper_.evaluations;
    }
  }

  // Applies the resets that the lanes have come to. Several may share a time.
  void apply_resets(Count first) {
    while (problem_.resets.times.width) {
      Count due[kLanes];
      for (int l = 0; l < kLanes; ++l) {
        const Clock& clock = clocks_[l];
        const double time = problem_.resets.times.at(clock.sample, clock.reset);
        due[l] = clock.is_running && time <= clock.t ? clock.reset : Resetter::kNotDue;
      }
      if (!resetter_.choose_lanes(first, due)) return;
      for (int l = 0; l < kLanes; ++l) {
        if (!resetter_.is_chosen(l)) continue;
        ++clocks_[l].reset;
        if (records_) append_input(notes_[l].before_resets, l);
      }
      resetter_.apply(stepper_.z0);
      has_started_ = false;
    }
  }

  void append_input(std::vector<Real>& states, int l) const {
    for (const Lanes& x : stepper_.z0.at) states.push_back(lane(x, l));
  }

  // Returns whether any lane is running. The others take steps of length zero.
  bool propose() {
    bool is_any_running = false;
    for (int l = 0; l < kLanes; ++l) {
      Clock& clock = clocks_[l];
      clock.proposal = clock.is_running ? proposal(clock) : Proposal{clock.t, false};
      interval_.set(problem_, clock.sample, l, clock.t, clock.proposal.end);
      if (clock.is_running) load_inputs(clock, l);
      is_any_running |= clock.is_running;
    }
    return is_any_running;
  }

  Proposal proposal(Clock& clock) const {
    const Span& span = problem_.spans[clock.sample];
    const double stop = next_stop(clock);
    if (problem_.is_adaptive) return clock.controller.propose(clock.t, stop);
    if (span.spacing == 0) return {stop, true};
    return propose_on_grid(clock.t, stop, span.start, span.spacing, problem_.time_eps);
  }

  void attempt() {
    if (!has_started_) stepper_.start(p_, interval_.first);
    stepper_.step(p_, interval_);
    Lanes errors{}, moves{}, rough{};
    if (problem_.is_adaptive) {
      errors = stepper_.error(p_, tolerance_);
    } else if (problem_.stops_at_nan) {
      for (const Lanes& x : stepper_.z1.at) errors += x - x;
    }
    has_interpolant_ = false;
    if (problem_.guard.vanishing_error) guard_steps(errors);
    const Lanes growths = ideal_growth(errors);
    bool jumps = false;
    for (int l = 0; l < kLanes; ++l) {
      Clock& clock = clocks_[l];
      if (!clock.is_running) continue;
      const bool is_accepted = judge(clock, lane(errors, l), lane(growths, l));
      if (records_ && problem_.seeks_jumps) {
        const double end = clock.proposal.end;
        set_lane(rough, l, clock.rough_steps.judge(clock.t, end, lane(errors, l), is_accepted));
      }
      if (is_accepted) {
        finish_step(clock, l);
        set_lane(moves, l, 1);
        if (clock.proposal.lands && problem_.jumps.has(clock.sample, clock.t)) {
          jumps = true;
          clock.rough_steps.restart();
        }
      }
      clock.outcome->evaluations = stepper_.evaluations;
      clock.outcome->jacobians = static_cast<std::uint32_t>(stepper_.jacobians);
    }
    const Lanes examined = records_ && problem_.examines_all ? moves : rough;
    if (any(examined != 0)) note_jumps(examined, rough);
    has_started_ = !any(moves != 0) || (stepper_.advance(moves != 0) && !jumps);
  }

  // Sets each clock's `longest`, and raises the error of a step that has passed over an input.
  void guard_steps(Lanes& errors) {
    const State &z0 = stepper_.z0, &z1 = stepper_.z1;
    State change = z1;
    change.add(splat(-1), z0);
    const Lanes moved = tolerance_.size(change, z0, z1);
    Lanes counts = splat(1);
    for (int l = 0; l < kLanes; ++l) {
      Clock& clock = clocks_[l];
      const double error = lane(errors, l), h = clock.proposal.end - clock.t;
      const bool is_at_rest = error < problem_.guard.vanishing_error &&
                              lane(moved, l) < problem_.guard.vanishing_change;
      clock.longest = longest_step(problem_.guard, is_at_rest, span(clock));
      if (!(clock.is_running && error <= 1)) continue;
      set_lane(counts, l, at_least(pieces(problem_, is_at_rest, h, span(clock)), 1));
    }
    if (!any(counts > 1)) return;

    // A stage that the step lacks is counted with the samples.
    const Count evaluations = stepper_.evaluations;
    stepper_.interpolate(p_, interpolant_);
    has_interpolant_ = true;
    const Count stages = stepper_.evaluations - evaluations;
    stepper_.evaluations = evaluations;
    const Lanes missed = first_missed(trial_, p_, tolerance_, interval_, interpolant_, z1, counts);
    for (int l = 0; l < kLanes; ++l) {
      Clock& clock = clocks_[l];
      if (lane(counts, l) < 2) continue;
      const double piece = lane(missed, l), count = lane(counts, l);
      clock.outcome->probes += static_cast<std::uint32_t>(stages + at_most(piece, count - 1));
      if (piece == count) continue;
      clock.longest = at_most(clock.longest, piece / count * (clock.proposal.end - clock.t));
      set_lane(errors, l, kMissedInput);
    }
  }

  // Adds to their paths those of the examined steps that may hold a jump.
  void note_jumps(Lanes examined, Lanes rough) {
    const State &z0 = stepper_.z0, &z1 = stepper_.z1;
    Count probes = 0;
    const Mask mask = may_jump(problem_, trial_, p_, tolerance_, interval_, z0, z1, examined != 0,
                               rough != 0, probes);
    const Lanes found = only(mask, examined);
    for (int l = 0; l < kLanes; ++l) {
      if (lane(examined, l) == 0) continue;
      clocks_[l].outcome->probes += static_cast<std::uint32_t>(probes);
      if (lane(found, l) == 0) continue;
      ++clocks_[l].outcome->chords;
      std::vector<double>& chords = notes_[l].chords;
      for (const Lanes& x : z0.at) chords.push_back(lane(x, l));
      chords.push_back(lane(interval_.first, l));
      for (const Lanes& x : z1.at) chords.push_back(lane(x, l));
      chords.push_back(lane(interval_.last, l));
    }
  }

  // Returns whether the attempt is accepted.
  bool judge(Clock& clock, double error, double growth) {
    Outcome& outcome = *clock.outcome;
    outcome.h = clock.proposal.end - clock.t;
    outcome.error = error;
    if (stepper_.evaluations > problem_.neval_max) return fail(clock, kTooManyEvaluations);
    if (!problem_.is_adaptive) return error == 0 || fail(clock, kNotFinite);
    const Verdict verdict = clock.controller.judge(clock.t, clock.proposal, error, growth);
    clock.controller.limit_next(clock.longest);
    if (verdict == Verdict::kStalled) return fail(clock, kStalled);
    outcome.rejected += verdict == Verdict::kRejected;
    return verdict == Verdict::kAccepted;
  }

  static bool fail(Clock& clock, Failure failure) {
    clock.outcome->failure = failure;
    return clock.is_running = false;
  }

  void finish_step(Clock& clock, int l) {
    const double end = clock.proposal.end;
    for (double t; (t = next_output(clock)) <= end; ++clock.output) {
      if (t == end) {
        stepper_.z1.store_lane(l, output(clock, clock.output));
        continue;
      }
      if (!has_interpolant_) stepper_.interpolate(p_, interpolant_);
      has_interpolant_ = true;
      interpolant_.read(l, (t - clock.t) / (end - clock.t), output(clock, clock.output));
    }
    notes_[l].times.push_back(end);
    if (records_) append_input(notes_[l].states, l);
    clock.outcome->t = clock.t = end;
    ++clock.outcome->accepted;
    clock.is_running = end < problem_.spans[clock.sample].end;
  }

  // The outputs that were not reached repeat the last one that was, or else the start.
  void pad_outputs(const Clock& clock) {
    clock.outcome->outputs = static_cast<std::uint32_t>(clock.output);
    const Real* start = problem_.z0 + clock.sample * kStates;
    const Real* last = clock.output ? output(clock, clock.output - 1) : start;
    for (Count row = clock.output; row < problem_.outputs.width; ++row) {
      for (int i = 0; i < kStates; ++i) output(clock, row)[i] = last[i];
    }
  }

  double next_stop(Clock& clock) const {
    while (problem_.stops.at(clock.sample, clock.stop) <= clock.t) ++clock.stop;
    return at_most(problem_.stops.at(clock.sample, clock.stop), problem_.spans[clock.sample].end);
  }
  void load_inputs(Clock& clock, int l) {
    if (!problem_.inputs.count) return;
    next_stop(clock);
    problem_.inputs.load(p_, l, clock.sample, clock.stop);
  }
  double span(const Clock& clock) const {
    return problem_.spans[clock.sample].end - problem_.spans[clock.sample].start;
  }
  double next_output(const Clock& clock) const {
    return problem_.outputs.at(clock.sample, clock.output);
  }
  Real* output(const Clock& clock, Count row) const {
    return outputs_ + (row * problem_.samples + clock.sample) * kStates;
  }

  const Problem& problem_;
  Path* paths_;
  bool records_;
  Real* outputs_;
  Outcome* outcomes_;

  Resetter resetter_;
  Poll poll_;
  Clock clocks_[kLanes];
  Notes notes_[kLanes];
  Constants p_;
  Tolerance tolerance_;
  Interval interval_;
  Stepper stepper_;
  Evaluation trial_;
  Interpolant interpolant_;
  bool has_started_ = false, has_interpolant_ = false;
};
