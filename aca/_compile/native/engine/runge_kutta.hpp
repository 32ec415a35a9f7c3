// Explicit Runge-Kutta methods, and their pullback. See `solvers/runge_kutta.py`.
#pragma once

#include "step.hpp"

class Stepper {
 public:
  State z0, z1;
  Count evaluations = 0, jacobians = 0;

  // Begins at z0. All attempts from there share this.
  void start(const Constants& p, Lanes t) { evaluate(p, 0, t, z0); }

  void step(const Constants& p, const Interval& interval) {
    interval_ = interval;
    known_ = 1;
    extend(p, kSolutionStages);
    z1 = z0;
    z1.add_sum(interval.h, kB, stages_, kSolutionStages);
  }

  Lanes error(const Constants& p, const Tolerance& tolerance) {
    extend(p, kErrorStages);
    const auto size = [&](const double* weights) {
      State difference{};
      difference.add_sum(interval_.h, weights, stages_, kErrorStages);
      return tolerance.size(difference, z0, z1);
    };
    const Lanes fine = size(kError);
    if (!kHasCoarseError) return fine;
    const Lanes coarse = size(kCoarseError);
    const Lanes length = ACA_EACH(sqrt, fine * fine + splat(kCoarseWeight) * coarse * coarse);
    const Lanes blended =
        choose(length < splat(kInfinity), fine * (fine / length), splat(kInfinity));
    return choose(fine == 0, fine, blended);
  }

  void interpolate(const Constants& p, Interpolant& interpolant) {
    extend(p, kInterpolantStages);
    interpolant.clear();
    interpolant.z0 = z0;
    for (int i = 0; i < kTerms; ++i) interpolant.terms[i].add(interval_.h, stages_[kTermStages[i]]);
  }

  // Moves z0 to z1 in some lanes. Returns whether the next step can do without `start`.
  bool advance(Mask moves) {
    z0.take_where(moves, z1);
    if (!kHasEndStage || known_ <= kSolutionStages) return false;
    stages_[0].take_where(moves, stages_[kEndStage]);
    return true;
  }

  const State& slope() const { return stages_[0]; }

  // `reading` holds the cotangents of the interpolant, if that was read.
  void pull(const Problem& problem, const Constants& p, const State& of_z1,
            const Interpolant* reading, Pulled& pulled) {
    for (State& x : of_stages_) x.clear();
    pulled.cotangent.clear();
    pulled.gradient.clear();
    of_end_ = of_z1;
    if (reading) pull_reading(p, *reading, pulled);
    pulled.cotangent.add(of_end_);
    for (int j = 0; j < kSolutionStages; ++j)
      of_stages_[j].add(interval_.h * splat(kB[j]), of_end_);

    const bool watches = problem.is_checked && problem.group_count;
    for (int r = 0; r < kRules; ++r) {
      sums_[r].clear();
      if (watches) share_sums_[r].clear();
    }
    for (int i = kSolutionStages - 1; i >= 0; --i) {
      if (watches) share_.clear();
      const State of_point = pull_stage(p, i, watches ? share_ : pulled.gradient, pulled.cotangent);
      if (watches) add_weight_gradients<1>(i, share_);
      for (int r = 0; problem.is_checked && r < kRules; ++r) {
        sums_[r].add(splat(kRuleWeights[r][i]), of_point);
        if (watches) share_sums_[r].add(splat(kRuleWeights[r][i]), share_);
      }
    }
    if (watches) pulled.gradient.add(share_sums_[0]);  // the first rule is the plain sum
    if (!watches) add_weight_gradients<kSolutionStages>(0, pulled.gradient);
    if (problem.is_checked) estimate(problem, pulled);
  }

 private:
  void evaluate(const Constants& p, int i, Lanes t, const State& z) {
    calls_[i].run(p, t, z, stages_[i]);
    ++evaluations;
  }

  void extend(const Constants& p, int count) {
    for (; known_ < count; ++known_) {
      const bool is_end = kHasEndStage && known_ == kEndStage;
      State point = is_end ? z1 : z0;  // a local one can stay in registers
      if (!is_end) point.add_sum(interval_.h, kA[known_], stages_, known_);
      evaluate(p, known_, interval_.time(kC[known_]), point);
    }
  }

  // Returns the cotangent of the stage's input, and passes it on.
  State pull_stage(const Constants& p, int i, Parameters& of_p, State& of_z0) {
    State of_point;
    calls_[i].pull_but_weights(p, of_stages_[i], of_point, of_p, scratches_[i]);
    const bool is_end = kHasEndStage && i == kEndStage;
    (is_end ? of_end_ : of_z0).add(of_point);
    for (int j = 0; j < i && !is_end; ++j) {
      if (kA[i][j] != 0) of_stages_[j].add(interval_.h * splat(kA[i][j]), of_point);
    }
    return of_point;
  }

  template <int kCount>
  void add_weight_gradients(int first_stage, Parameters& of_p) const {
    Evaluation::add_weight_gradients<kCount>(calls_ + first_stage, scratches_ + first_stage, of_p);
  }

  void pull_reading(const Constants& p, const Interpolant& reading, Pulled& pulled) {
    extend(p, kInterpolantStages);
    pulled.cotangent.add(reading.z0);
    for (int i = 0; i < kTerms; ++i) of_stages_[kTermStages[i]].add(interval_.h, reading.terms[i]);
    for (int i = kInterpolantStages - 1; i >= kSolutionStages; --i) {
      pull_stage(p, i, pulled.gradient, pulled.cotangent);
      add_weight_gradients<1>(i, pulled.gradient);
    }
  }

  void estimate(const Problem& problem, Pulled& pulled) {
    Lanes norms[kRules];
    for (int r = 0; r < kRules; ++r) norms[r] = sums_[r].norm();
    apply_rules(norms, pulled.error, pulled.roughness);
    if (!problem.group_count) return;
    for (int r = 0; r < kRules; ++r) group_sizes(problem, share_sums_[r], share_norms_[r]);
    for (Count j = 0; j < problem.group_count; ++j) {
      for (int r = 0; r < kRules; ++r) norms[r] = share_norms_[r].at[j];
      Lanes error, roughness;
      apply_rules(norms, error, roughness);
      pulled.shares.at[j] = norms[0];
      pulled.share_errors.at[j] = error + roughness;
    }
  }

  // `NullRules.errors` in `solvers/null_rules.py`.
  static void apply_rules(const Lanes* norms, Lanes& error, Lanes& roughness) {
    error = roughness = Lanes{};
    for (int r = 1; r < kRules; ++r) {
      const Lanes ratio = norms[r] / (norms[0] + norms[r] / splat(kLargestRuleSum));
      const Lanes factor = ACA_EACH(exp, splat(kRulePowers[r]) * ACA_EACH(log, ratio));
      const Lanes found = only(norms[r] != 0, splat(kRuleScales[r]) * norms[r] * factor);
      r == 1 ? error = found : roughness = larger(roughness, found);
    }
  }

  Interval interval_;
  int known_ = 0;  // stages
  Evaluation calls_[kStages];
  State stages_[kStages], of_stages_[kStages], of_end_, sums_[kRules];
  Parameters share_, share_sums_[kRules], share_norms_[kRules];
  Vector<kSlots> scratches_[kStages];
};
