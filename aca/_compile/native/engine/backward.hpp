// The backward pass for one block of samples: take a step again, pull back, and check the error.
//
// A step that fails is redone as adaptive substeps, whose inputs come from its interpolant. See
// `refine/refiner.py`. Each lane goes its own way, so in one round some lanes take a whole step
// and others a substep.
#pragma once

#include <algorithm>

#include "error_control.hpp"
#include "resets.hpp"

// Where the gradients go. `of_shared` is summed over the samples; the others have a row for each.
struct Gradients {
  Real *of_z0, *of_own;
  double* of_shared;
  Real* of_resets_own;  // laid out as `Resets.own` is
  double* of_resets_shared;
  Real* of_inputs;  // likewise as `Inputs.table`
};

// The most that any of some samples has needed.
struct Effort {
  Count has_stalled, evaluations, refined;
};

class Backward {
 public:
  // `reached` has for each sample how many outputs its forward pass came to.
  Backward(const Problem& problem, const Path* paths, const Real* of_outputs, const Count* reached,
           Effort* effort)
      : problem_(problem),
        paths_(paths),
        of_outputs_(of_outputs),
        reached_(reached),
        effort_(*effort),
        resetter_(problem) {}

  void run(Count first, const Gradients& gradients) {
    begin(first);
    while (propose()) {
      poll_(problem_);
      attempt();
      move_input_gradients(gradients.of_inputs);
      pull_resets(first, gradients);
    }
    for (int l = 0; l < kLanes && first + l < problem_.samples; ++l) finish(l, gradients);
  }

 private:
  struct Rewind {
    Count sample = 0, n = -1;  // the step that is being pulled back
    Count stop = 0;            // the one that ends the attempt's interval
    Count resets = 0;          // how many are still to come
    Count outputs = 0;         // how many are still to come
    Count outputs_before = 0;  // of those, how many precede the attempt
    double t0 = 0, t1 = 0;     // the attempt's ends

    bool is_split = false;
    double s = 1;  // the fraction of the step that is left. The controller's time is -s.
    Proposal proposal{};
    Controller controller;
    double longest = 0;   // of the substeps, as a fraction
    double resolved = 0;  // the length that the last step's substeps reached, if that was short
    Count refined = 0;    // steps
    Count spent = 0;      // evaluations in substeps
  };

  void begin(Count first) {
    problem_.load_parameters(p_, first);
    problem_.load_states(stepper_.z0, problem_.z0, first);
    cotangent_.clear();
    gradient_.clear();
    stepper_.evaluations = 0;
    for (int l = 0; l < kLanes; ++l) {
      Rewind& rewind = rewinds_[l] = {};
      rewind.sample = problem_.sample_in(first, l);
      rewind.t0 = problem_.spans[rewind.sample].start;
      if (first + l >= problem_.samples) continue;
      // The steps after the last output that matters are skipped. They may have blown up.
      rewind.outputs = reached_[rewind.sample];
      while (rewind.outputs && is_zero(of_output(rewind, rewind.outputs - 1))) --rewind.outputs;
      const double* times = paths_[rewind.sample].times();
      const Count steps = paths_[rewind.sample].steps();
      rewind.n = rewind.outputs ? steps - 1 : -1;
      while (rewind.n >= 0 && times[rewind.n] >= output_time(rewind, rewind.outputs - 1))
        --rewind.n;
      while (rewind.n >= 0 && reset_time(rewind, rewind.resets) <= times[rewind.n]) ++rewind.resets;
      controls_[l].begin(problem_, steps);
    }
  }

  // The next attempt may lie in another interval. An idle lane has no gradient to move.
  void move_input_gradients(Real* of_inputs) {
    const Inputs& inputs = problem_.inputs;
    for (Count j = 0; j < inputs.count; ++j) {
      Lanes& gradient = gradient_.at[inputs.slots[j]];
      for (int l = 0; l < kLanes; ++l) {
        const Real share = lane(gradient, l);
        if (share != 0) of_inputs[inputs.place(rewinds_[l].sample, rewinds_[l].stop, j)] += share;
      }
      gradient = Lanes{};
    }
  }

  // Pulls back through the resets that lie between the step just pulled back and the one before.
  void pull_resets(Count first, const Gradients& gradients) {
    while (problem_.resets.times.width) {
      Count due[kLanes];
      for (int l = 0; l < kLanes; ++l) {
        const Rewind& rewind = rewinds_[l];
        const Count last = rewind.resets - 1;
        const bool is_due =
            last >= 0 && reset_time(rewind, last) >= paths_[rewind.sample].times()[rewind.n + 1];
        due[l] = is_due ? last : Resetter::kNotDue;
      }
      if (!resetter_.choose_lanes(first, due)) return;
      State input{};
      for (int l = 0; l < kLanes; ++l) {
        if (!resetter_.is_chosen(l)) continue;
        Rewind& rewind = rewinds_[l];
        input.load_lane(l, paths_[rewind.sample].before_reset(--rewind.resets));
      }
      resetter_.apply(input);
      resetter_.pull(cotangent_, gradients.of_resets_own, gradients.of_resets_shared);
    }
  }

  // Sets the times and the input of each lane's next attempt. Returns whether there is any.
  bool propose() {
    bool is_any_running = false;
    for (int l = 0; l < kLanes; ++l) {
      Rewind& rewind = rewinds_[l];
      rewind.t1 = rewind.t0;
      if (rewind.n >= 0) {
        is_any_running = true;
        rewind.proposal = rewind.is_split ? rewind.controller.propose(-rewind.s, 0) : Proposal{};
        const double earlier = -rewind.proposal.end;
        rewind.t0 = time_at(rewind, earlier), rewind.t1 = time_at(rewind, rewind.s);
        if (earlier > 0) whole_step_.read(l, earlier, row_);
        const Real* checkpoint = paths_[rewind.sample].state(rewind.n);
        stepper_.z0.load_lane(l, earlier > 0 ? row_ : checkpoint);
        if (problem_.inputs.count) {
          rewind.stop = problem_.stops.count_before(rewind.sample, time_at(rewind, 1));
          problem_.inputs.load(p_, l, rewind.sample, rewind.stop);
        }
      }
      interval_.set(problem_, rewind.sample, l, rewind.t0, rewind.t1);
    }
    return is_any_running;
  }

  void attempt() {
    const Count evaluations_before = stepper_.evaluations;
    stepper_.start(p_, interval_.first);
    stepper_.step(p_, interval_);
    const bool reads = gather_outputs();
    stepper_.pull(problem_, p_, of_z1_, reads ? &reading_ : nullptr, pulled_);

    const Lanes states = stepper_.z0.norm(), cotangents = pulled_.cotangent.norm();
    Lanes accepts{}, splits{}, dies{};
    has_rechecked_ = false;
    for (int l = 0; l < kLanes; ++l) {
      Rewind& rewind = rewinds_[l];
      if (rewind.n < 0) continue;
      const Estimate found(problem_, pulled_, l, states, cotangents, has_outputs(rewind));
      if (rewind.is_split) rewind.spent += stepper_.evaluations - evaluations_before;
      const bool was_split = rewind.is_split;
      if (!problem_.is_checked || (was_split ? judge_substep(found) : judge_step(found))) {
        set_lane(accepts, l, 1);
        set_lane(dies, l, was_split && rewind.proposal.end < 0 && controls_[l].has_died_out(found));
        move_on(rewind);
      }
      set_lane(splits, l, rewind.is_split && !was_split);
    }
    effort_.evaluations = std::max(effort_.evaluations, stepper_.evaluations);
    if (any(splits != 0)) keep_interpolant(splits != 0);
    cotangent_.take_where(accepts != 0, pulled_.cotangent);
    if (any(dies != 0)) cotangent_.take_where(dies != 0, State{});
    for (int i = 0; i < kParameters; ++i) gradient_[i] += only(accepts != 0, pulled_.gradient[i]);
  }

  // Finds the cotangents that enter each attempt. Returns whether any is from inside it.
  bool gather_outputs() {
    of_z1_ = cotangent_;
    bool reads = false;
    for (int l = 0; l < kLanes; ++l) {
      Rewind& rewind = rewinds_[l];
      Count& row = rewind.outputs_before = rewind.outputs;
      for (double t; rewind.n >= 0 && row && (t = output_time(rewind, row - 1)) > rewind.t0;
           --row) {
        if (t == rewind.t1) {
          of_z1_.add_to_lane(l, 1, of_output(rewind, row - 1));
          continue;
        }
        if (!reads) reading_.clear();
        reads = true;
        reading_.add_reading(l, fraction(rewind, t), of_output(rewind, row - 1));
      }
    }
    return reads;
  }

  // Outputs blur an estimate. Before such a pullback fails, it is repeated with them at its end.
  double error_of(const Estimate& found) {
    const Rewind& rewind = rewinds_[found.l];
    const double error = controls_[found.l].error(found, !rewind.is_split);
    if (error <= 1 || !has_outputs(rewind)) return error;
    if (!has_rechecked_) recheck();
    const Estimate again(problem_, rechecked_, found.l, splat(found.state), recheck_norms_, false);
    return controls_[found.l].error(again, !rewind.is_split);
  }

  void recheck() {
    of_z1_ = cotangent_;
    for (int l = 0; l < kLanes; ++l) {
      const Rewind& rewind = rewinds_[l];
      for (Count row = rewind.outputs_before; row < rewind.outputs; ++row) {
        const double share = (1 + fraction(rewind, output_time(rewind, row))) / 2;
        of_z1_.add_to_lane(l, share, of_output(rewind, row));
      }
    }
    stepper_.pull(problem_, p_, of_z1_, nullptr, rechecked_);
    recheck_norms_ = rechecked_.cotangent.norm();
    has_rechecked_ = true;
  }

  bool judge_step(const Estimate& found) {
    Rewind& rewind = rewinds_[found.l];
    const double length = rewind.t1 - rewind.t0;
    // A step far longer than the substeps just taken could pass only by chance.
    const bool is_long =
        rewind.resolved > 0 && length > kSubstepLimits.most_growth * rewind.resolved;
    const double error = is_long ? kInfinity : error_of(found);
    if (error <= 1) {
      controls_[found.l].accept(found, false);
      rewind.resolved = 0;
      return true;
    }
    if (!is_long) controls_[found.l].reject(found, error);
    double first = at_least(1 / std::sqrt(error), kShortestFirstSubstep);
    if (rewind.resolved > 0) first = rewind.resolved / length;
    rewind.controller = Controller(kDamps ? 0.5 : at_most(first, 0.5), kSubstepLimits);
    rewind.is_split = true, rewind.longest = 0;
    effort_.refined = std::max(effort_.refined, ++rewind.refined);
    return false;
  }

  bool judge_substep(const Estimate& found) {
    Rewind& rewind = rewinds_[found.l];
    const double error = error_of(found), growth = lane(ideal_growth(splat(error)), 0);
    const Verdict verdict = rewind.controller.judge(-rewind.s, rewind.proposal, error, growth);
    if (verdict == Verdict::kStalled || rewind.spent > problem_.neval_max) {
      effort_.has_stalled = true;
      rewind.n = -1;
      return false;
    }
    if (verdict == Verdict::kRejected) return false;
    controls_[found.l].accept(found, !rewind.proposal.lands);
    rewind.longest = at_least(rewind.longest, rewind.s + rewind.proposal.end);
    if (rewind.proposal.lands) {
      const bool is_far_off = rewind.longest * kSubstepLimits.most_growth < 1;
      rewind.resolved = is_far_off * rewind.longest * (time_at(rewind, 1) - time_at(rewind, 0));
    }
    return true;
  }

  static void move_on(Rewind& rewind) {
    rewind.outputs = rewind.outputs_before;
    rewind.s = -rewind.proposal.end;
    if (rewind.s == 0) --rewind.n, rewind.s = 1, rewind.is_split = false;
  }

  void keep_interpolant(Mask mask) {
    stepper_.interpolate(p_, reading_);
    whole_step_.z0.take_where(mask, reading_.z0);
    for (int i = 0; i < kTerms; ++i) whole_step_.terms[i].take_where(mask, reading_.terms[i]);
  }

  void finish(int l, const Gradients& gradients) {
    const Rewind& rewind = rewinds_[l];
    for (Count row = 0; row < rewind.outputs; ++row) {  // those at the start
      cotangent_.add_to_lane(l, 1, of_output(rewind, row));
    }
    cotangent_.store_lane(l, gradients.of_z0 + rewind.sample * kStates);
    Real* of_own = gradients.of_own + rewind.sample * problem_.own_count;
    for (Count j = 0; j < problem_.own_count; ++j) {
      of_own[j] = lane(gradient_.at[problem_.own_slots[j]], l);
    }
    for (int i = 0; i < kParameters; ++i) gradients.of_shared[i] += lane(gradient_[i], l);
  }

  double time_at(const Rewind& rewind, double s) const {
    const double* ends = paths_[rewind.sample].times() + rewind.n;
    return s == 1 ? ends[1] : ends[0] + s * (ends[1] - ends[0]);
  }
  static double fraction(const Rewind& rewind, double t) {
    return (t - rewind.t0) / (rewind.t1 - rewind.t0);
  }
  static bool has_outputs(const Rewind& rewind) { return rewind.outputs_before < rewind.outputs; }
  double reset_time(const Rewind& rewind, Count number) const {
    return problem_.resets.times.at(rewind.sample, number);
  }
  double output_time(const Rewind& rewind, Count row) const {
    return problem_.outputs.at(rewind.sample, row);
  }
  const Real* of_output(const Rewind& rewind, Count row) const {
    return of_outputs_ + (row * problem_.samples + rewind.sample) * kStates;
  }
  static bool is_zero(const Real* row) {
    for (int i = 0; i < kStates; ++i) {
      if (row[i] != 0) return false;
    }
    return true;
  }

  const Problem& problem_;
  const Path* paths_;
  const Real* of_outputs_;
  const Count* reached_;
  Effort& effort_;

  Resetter resetter_;
  Poll poll_;
  Rewind rewinds_[kLanes];
  ErrorControl controls_[kLanes];
  Constants p_;
  Parameters gradient_;
  State cotangent_, of_z1_;
  Real row_[kStates];
  Interval interval_;
  Stepper stepper_;
  Interpolant reading_, whole_step_{};
  Pulled pulled_{}, rechecked_{};
  Lanes recheck_norms_{};
  bool has_rechecked_ = false;
};
