// Step size control for one sample. `solvers/control.py` explains each rule, and has the constants.
#pragma once

#include "problem.hpp"

inline double at_least(double x, double low) { return x < low ? low : x; }
inline double at_most(double x, double high) { return x > high ? high : x; }
inline double clamp(double x, double low, double high) { return at_most(at_least(x, low), high); }

inline double resolution(double t) {
  using Double = std::numeric_limits<double>;
  return std::fabs(t) * (3 * Double::epsilon()) + Double::min() / Double::epsilon();
}

struct Proposal {
  double end;
  bool lands;  // on the next stop
};

enum class Verdict { kAccepted, kRejected, kStalled };

// The factor on a step's length that would make its error 1. `pow` has no fast vector form.
inline Lanes ideal_growth(Lanes error) {
  return ACA_EACH(exp, splat(-1.0 / kErrorOrder) * ACA_EACH(log, error));
}

class Controller {
 public:
  Controller() = default;
  Controller(double h, const StepLimits& limits)
      : limits_(&limits), h_(clamp(h, limits.min_step, limits.max_step)) {}

  Proposal propose(double t, double stop) const {
    const double least = resolution(t), h = at_least(h_, least);
    const double longest = was_rejected_ ? h : at_most(kStretch * h, limits_->max_step);
    const bool lands = stop - t <= longest + least;
    return {lands ? stop : t + h, lands};
  }

  // `error` is in units of the tolerance, and `growth` is its `ideal_growth`.
  Verdict judge(double t, Proposal proposal, double error, double growth) {
    const StepLimits& limits = *limits_;
    const double h = proposal.end - t;
    const bool is_accepted = error <= 1, is_finite = error < kInfinity;
    non_finite_trials_ = is_finite ? 0 : non_finite_trials_ + 1;
    const bool cannot_shrink = non_finite_trials_ >= kMostNonFiniteTrials ||
                               h <= 3 * resolution(t) ||
                               (limits.min_step > 0 && h <= limits.min_step + 2 * resolution(t));

    const double ideal = is_finite ? limits.safety * growth : 0;
    const double factor = clamp(ideal, limits.most_shrinkage, limits.most_growth);
    double grown = h * (was_rejected_ ? at_most(factor, 1) : factor);
    if (proposal.lands) grown = at_least(grown, h_);
    const double following = is_accepted ? grown : h * at_most(factor, kLeastShrinkage);
    h_ = clamp(following, limits.min_step, limits.max_step);
    was_rejected_ = !is_accepted;
    if (is_accepted) return Verdict::kAccepted;
    return cannot_shrink ? Verdict::kStalled : Verdict::kRejected;
  }

  void limit_next(double longest) { h_ = at_least(at_most(h_, longest), limits_->min_step); }

 private:
  const StepLimits* limits_ = nullptr;
  double h_ = 0;
  bool was_rejected_ = false;
  int non_finite_trials_ = 0;
};

class RoughSteps {
 public:
  // Takes note of an attempt. Returns whether it is accepted, and rough.
  bool judge(double t, double end, double error, bool is_accepted) {
    double length = 1;
    for (int power = 0; power < kErrorOrder; ++power) length *= end - t;
    const double constant = error / length;
    const bool is_inside = t < rejected_until_;
    const bool is_sudden = constant > kRougher * error_constant_;
    const bool has_collapsed = kRougher * (end - t) < longest_rejected_;
    const bool is_rough = is_inside && error > kLeastJumpError && (is_sudden || has_collapsed);
    if (is_accepted || std::isnan(error_constant_)) error_constant_ = constant;
    if (is_accepted) return is_rough;
    longest_rejected_ = at_least(is_inside * longest_rejected_, end - t);
    rejected_until_ = at_least(rejected_until_, end);
    return false;
  }

  void restart() { error_constant_ = std::numeric_limits<double>::quiet_NaN(); }

 private:
  double rejected_until_ = -kInfinity, longest_rejected_ = 0;
  double error_constant_ = std::numeric_limits<double>::quiet_NaN();
};

inline Proposal propose_on_grid(double t, double stop, double t0, double h, double eps) {
  const auto slack = [=](double time) {
    return at_most(kGridRoundings * eps * (std::fabs(t0) + std::fabs(time)) / h, kMostGridSlack);
  };
  double n = std::floor((t - t0) / h + slack(t)) + 1;
  if (t0 + n * h <= t) ++n;
  const bool lands = (stop - t0) / h - n <= slack(stop);
  return {lands ? stop : t0 + n * h, lands};
}

// The Euler step that the first step is guessed from, given the sizes of the state and its slope.
inline double trial_step(double state, double slope, double room) {
  const bool is_informative = state > kLeastSize && slope > kLeastSize && state + slope < kInfinity;
  return at_most(is_informative ? kTrialShare * state / slope : kCautiousStep, room / 2);
}

// `change` is the size of the slope's change over that trial step.
inline double first_step(double trial, double slope, double change, double room) {
  if (!(slope + change < kInfinity && trial > 0)) return trial;
  const double rate = at_least(slope, change / trial);
  if (rate <= kLeastRate) return room < kInfinity ? kShareAtRest * room : kCautiousStep;
  return at_most(trial / kTrialShare, std::pow(kFirstError / rate, 1.0 / kErrorOrder));
}

inline double longest_step(const InputGuard& guard, bool is_at_rest, double span) {
  const double steps = is_at_rest ? guard.steps_at_rest : guard.steps_in_motion;
  return steps ? span / steps : kInfinity;
}

// Into how many pieces the samples cut a step of length h.
inline double pieces(const Problem& problem, bool is_at_rest, double h, double span) {
  const InputGuard& guard = problem.guard;
  const double samples = is_at_rest ? guard.samples_at_rest : guard.samples_in_motion;
  return h > 2 * problem.limits.min_step ? std::ceil(h / span * samples / kStretch) : 0;
}

// The true times of one step, for each lane.
struct Interval {
  Lanes start{}, h{};
  Lanes first{}, last{};  // what the field sees at the ends: just inside, if it jumps there

  void set(const Problem& problem, Count sample, int l, double t0, double t1) {
    const double direction = problem.spans[sample].direction;
    const auto seen = [&](double t, double side) {
      const Real time = static_cast<Real>(direction * t);
      const Real towards = static_cast<Real>(side * direction * kInfinity);
      return problem.jumps.has(sample, t) ? std::nextafter(time, towards) : time;
    };
    set_lane(start, l, direction * t0);
    set_lane(h, l, direction * (t1 - t0));
    set_lane(first, l, seen(t0, 1));
    set_lane(last, l, seen(t1, -1));
  }

  Lanes time(double fraction) const {
    return fraction == 1 ? last : fraction == 0 ? first : start + splat(fraction) * h;
  }
};

struct Tolerance {
  State rtol, atol;
  bool minds_peaks;

  Lanes allowed(int i, const State& z0, const State& z1) const {
    return atol[i] + rtol[i] * larger(magnitude(z0[i]), magnitude(z1[i]));
  }

  // The size of x in units of the tolerance, on a step from z0 to z1. NaN wins.
  // Each element is allowed at least the share `rounding` of its change.
  Lanes size(const State& x, const State& z0, const State& z1, double rounding = 0) const {
    State scaled;
    for (int i = 0; i < kStates; ++i) {
      Lanes unit = allowed(i, z0, z1);
      if (rounding > 0) unit = larger(unit, splat(rounding) * magnitude(z1[i] - z0[i]));
      scaled[i] = x[i] / unit;
    }
    Lanes worst{};
    int i = 0;
    for (const int size : kMemberSizes) {
      Lanes sum{};
      for (const int end = i + size; i < end; ++i) sum += scaled[i] * scaled[i];
      worst = larger(sum / splat(size), worst);
    }
    for (i = 0; minds_peaks && i < kStates; ++i) {
      worst = larger(scaled[i] * scaled[i] / splat(kDiluting), worst);
    }
    return ACA_EACH(sqrt, worst);
  }
};
