// How much error one sample's pullbacks may have. `refine/control.py` explains each rule.
#pragma once

#include "step.hpp"

// The largest of some numbers. NaN wins.
inline double worst(double a, double b) { return a > b || a != a ? a : b; }

// One lane of a pullback's norms, weighted as in `Estimator.estimate`.
struct Estimate {
  double state, cotangent, error, roughness, weight;
  const Pulled& pulled;
  int l;

  Estimate(const Problem& problem, const Pulled& of, int which, Lanes states, Lanes cotangents,
           bool has_outputs)
      : state(lane(states, which)),
        cotangent(lane(cotangents, which)),
        error(lane(of.error, which)),
        weight(problem.is_small ? kRoughnessIfSmall : kRoughnessIfLarge),
        pulled(of),
        l(which) {
    roughness = weight * lane(of.roughness, l);
    if (problem.is_small) return;
    const double of_kinks = at_most(roughness, kKink * cotangent);
    error = worst(error - of_kinks, error / kMostExcused);
    if (has_outputs) roughness -= of_kinks;
  }

  double share(Count j) const { return lane(pulled.shares.at[j], l); }
  double share_error(Count j) const { return weight * lane(pulled.share_errors.at[j], l); }
};

class ErrorControl {
 public:
  void begin(const Problem& problem, Count steps) {
    problem_ = &problem;
    steps_ = static_cast<double>(steps);
    budget_ = kBudget * std::sqrt(problem.rtol);
    accepted_ = cost_ = 0, reserve_ = 1, floor_ = std::numeric_limits<double>::min();
    sums_.assign(static_cast<std::size_t>(problem.group_count), 0);
    largest_ = sums_;
  }

  // In units of the limit. It is infinite after an overflow.
  double error(const Estimate& found, bool is_whole) {
    const double given = problem_->step_limit;
    const double size = at_least(found.cotangent, floor_) + 0 * found.cotangent;
    const double fast = found.error / size, rough = found.roughness / size;
    const double shares = fast < 1 ? of_shares(found) : 0;
    const double root = given > 0 ? 1 : std::sqrt(steps_);
    const double errors = fast + worst(rough, shares * (accepted_ + 1) / steps_) / root;
    const double even = at_least(budget_ / steps_, at_most(problem_->rtol, budget_ * budget_));
    const double limit = given > 0 ? given : even;
    cost_ = 0;
    if (errors != errors) return kInfinity;
    if (errors <= limit || !is_whole || given > 0) return errors / limit;
    const double random = worst(rough, shares) / budget_;
    const double of_kink = rough > kLoneKink * fast ? rough : 0;
    cost_ = (fast + of_kink) / budget_ + random * random;
    return at_most(errors / limit, 2 * cost_ / reserve_);
  }

  void accept(const Estimate& found, bool adds_step) {
    steps_ = at_least(steps_, ++accepted_) + adds_step;
    for (std::size_t j = 0; j < sums_.size(); ++j) sums_[j] += found.share(j);
    reserve_ -= cost_;
    floor_ = std::fmax(floor_, kExtinct * found.cotangent);
  }

  void reject(const Estimate& found, double error) {
    if (error > kFarOff || found.error > kUnstable * found.cotangent) {
      budget_ = at_most(std::sqrt(problem_->rtol), kStrictBudget);
    }
  }

  bool has_died_out(const Estimate& found) const { return found.cotangent < floor_; }

 private:
  double of_shares(const Estimate& found) {
    const double noise = kRoundings * problem_->eps * found.state * found.cotangent;
    const auto total = [&](std::size_t j) {
      return at_least(largest_[j], sums_[j] + found.share(j));
    };
    double most = 0, relative = 0;
    for (std::size_t j = 0; j < sums_.size(); ++j) {
      largest_[j] = at_least(largest_[j], found.share(j));
      most = at_least(most, total(j));
    }
    for (std::size_t j = 0; j < sums_.size(); ++j) {
      relative =
          at_least(relative, (found.share_error(j) - noise) / at_least(total(j), kFaint * most));
    }
    return relative;
  }

  const Problem* problem_ = nullptr;
  double steps_ = 0, accepted_ = 0, budget_ = 0, reserve_ = 0, cost_ = 0, floor_ = 0;
  std::vector<double> sums_, largest_;  // of each watched gradient's shares
};
