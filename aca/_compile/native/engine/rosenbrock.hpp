// Rodas5P, and its pullback. See `solvers/rosenbrock.py`.
#pragma once

#include "step.hpp"

// The inverse of a small matrix, by Gauss-Jordan elimination. Each lane has pivots of its own.
class Inverse {
 public:
  // Of I - factor·J. If that is singular the result is not finite, and so the step fails.
  void of(Lanes factor, const State* jacobian) {
    for (int i = 0; i < kStates; ++i) {
      left_[i].clear();
      rows_[i].clear();
      left_[i][i] = rows_[i][i] = splat(1);
      left_[i].add(-factor, jacobian[i]);
    }
    for (int k = 0; k < kStates; ++k) {
      for (int i = k + 1; i < kStates; ++i) {
        const Mask is_larger = magnitude(left_[i][k]) > magnitude(left_[k][k]);
        if (any(is_larger)) {
          swap_where(is_larger, left_[i], left_[k]);
          swap_where(is_larger, rows_[i], rows_[k]);
        }
      }
      const Lanes reciprocal = 1 / left_[k][k];
      for (int j = 0; j < kStates; ++j) left_[k][j] *= reciprocal, rows_[k][j] *= reciprocal;
      for (int i = 0; i < kStates; ++i) {
        const Lanes multiple = -left_[i][k];
        if (i == k || !any(multiple != 0)) continue;
        left_[i].add(multiple, left_[k]);
        rows_[i].add(multiple, rows_[k]);
      }
    }
  }

  State times(const State& x) const {
    State y;
    for (int i = 0; i < kStates; ++i) y[i] = rows_[i].inner(x);
    return y;
  }

  State transposed_times(const State& x) const {
    State y{};
    for (int i = 0; i < kStates; ++i) y.add(x[i], rows_[i]);
    return y;
  }

 private:
  static void swap_where(Mask mask, State& a, State& b) {
    const State old_a = a;
    a.take_where(mask, b);
    b.take_where(mask, old_a);
  }

  State left_[kStates], rows_[kStates];
};

// It has the same members as the Runge-Kutta stepper.
class Stepper {
 public:
  State z0, z1;
  Count evaluations = 0, jacobians = 0;

  void start(const Constants& p, Lanes t) {
    calls_[0].run(p, t, z0, slope_);
    // An infinite derivative, as that of √z at 0, counts as none.
    const auto finite = [](Lanes x) { return only(x - x == 0, x); };
    State direction{};
    for (int j = 0; j < kStates; ++j) {
      direction[j] = splat(1);
      derivative_.run(p, t, z0, Lanes{}, direction);
      for (int i = 0; i < kStates; ++i) jacobian_[i][j] = finite(derivative_[i]);
      direction[j] = Lanes{};
    }
    derivative_.run(p, t, z0, splat(1), direction);
    for (int i = 0; i < kStates; ++i) drift_[i] = finite(derivative_[i]);
    ++evaluations, ++jacobians;
  }

  void step(const Constants& p, const Interval& interval) {
    interval_ = interval;
    const Lanes h = interval.h, gamma_h = splat(kGamma) * h;
    inverse_.of(gamma_h, jacobian_);
    State slope = slope_;
    for (int i = 0; i < kStages; ++i) {
      z1 = z0;
      z1.add_sum(splat(1), kA[i], increments_, i);
      if (i) calls_[i].run(p, interval.time(kTimes[i]), z1, slope), ++evaluations;
      State right{};
      right.add(gamma_h, slope);
      right.add(gamma_h * h * splat(kD[i]), drift_);
      right.add_sum(splat(kGamma), kC[i], increments_, i);
      increments_[i] = inverse_.times(right);
    }
    z1.add(increments_[kStages - 1]);
  }

  // The error at the step's end, or the residual of its interpolant, whichever is larger.
  Lanes error(const Constants& p, const Tolerance& tolerance) {
    State middle = z0, slope, residual{};
    middle.add_sum(splat(1), kMiddle, increments_, kStages);
    calls_[kStages].run(p, interval_.time(0.5), middle, slope), ++evaluations;
    residual.add(splat(kGamma) * interval_.h, slope);
    residual.add_sum(splat(-kGamma), kMiddleRate, increments_, kStages);
    State error = inverse_.times(residual);
    for (int i = 0; i < kStates; ++i) {
      error[i] = larger(magnitude(error[i]), magnitude(increments_[kStages - 1][i]));
    }
    return tolerance.size(error, z0, z1, kStepRoundings * std::numeric_limits<Real>::epsilon());
  }

  void interpolate(const Parameters&, Interpolant& interpolant) {
    interpolant.clear();
    interpolant.z0 = z0;
    for (int i = 0; i < kTerms; ++i) {
      interpolant.terms[i].add_sum(splat(1), kTermRows[i], increments_, kStages);
    }
  }

  bool advance(Mask moves) {
    z0.take_where(moves, z1);
    return false;
  }

  const State& slope() const { return slope_; }

  void pull(const Problem& problem, const Constants& p, const State& of_z1,
            const Interpolant* reading, Pulled& pulled) {
    pulled.cotangent = of_z1;
    if (reading) pulled.cotangent.add(reading->z0);
    for (int j = 0; j < kStages; ++j) {
      of_increments_[j].clear();
      of_increments_[j].add(splat(kTermRows[0][j]), of_z1);  // the first term is z1 - z0
      for (int i = 0; reading && i < kTerms; ++i) {
        of_increments_[j].add(splat(kTermRows[i][j]), reading->terms[i]);
      }
    }
    pull_increments(p, pulled.cotangent, pulled.gradient);
    if (problem.is_checked) estimate(problem, p, of_z1, pulled);
  }

 private:
  // Adds to `of_z0`, and sets `of_p`. Gradients flow through the Jacobian too.
  void pull_increments(const Constants& p, State& of_z0, Parameters& of_p) {
    const Lanes h = interval_.h;
    of_p.clear();
    for (int i = kStages - 1; i >= 0; --i) {
      const State of_right = inverse_.transposed_times(of_increments_[i]);
      State of_slope{}, of_point;
      of_slope.add(splat(kGamma) * h, of_right);
      calls_[i].pull(p, of_slope, of_point, of_p, scratch_);
      of_z0.add(of_point);
      for (int j = 0; j < i; ++j) {
        of_increments_[j].add(splat(kGamma * kC[i][j]), of_right);
        of_increments_[j].add(splat(kA[i][j]), of_point);
      }
      derivative_.run(p, interval_.first, z0, h * splat(kD[i]), increments_[i]);
      derivative_.pull(p, of_slope, of_z0, of_p);
    }
  }

  // `EmbeddedEstimator` in `refine/estimators.py`: a pullback through the error estimate, of which
  // only what two earlier steps would leave counts.
  void estimate(const Problem& problem, const Constants& p, const State& of_z1, Pulled& pulled) {
    for (State& x : of_increments_) x.clear();
    of_increments_[kStages - 1] = of_z1;
    of_increments_[kStages - 1].add(pulled.cotangent);
    State error{}, of_slope{}, unused;
    pull_increments(p, error, error_of_p_);
    const State once = inverse_.transposed_times(error), twice = inverse_.transposed_times(once);
    pulled.error = larger(twice.norm(), error.norm() * survival(error, once, twice));
    pulled.roughness = Lanes{};
    if (!problem.group_count) return;
    of_slope.add(splat(kGamma) * interval_.h, once);
    of_slope.add(splat(kGamma) * interval_.h, twice);
    calls_[0].pull(p, of_slope, unused, error_of_p_, scratch_);
    group_sizes(problem, pulled.gradient, pulled.shares);
    group_sizes(problem, error_of_p_, pulled.share_errors);
  }

  // How much of an oscillating mode the ODE itself leaves after a step.
  static Lanes survival(const State& u, const State& v, const State& w) {
    const Lanes uu = u.inner(u), uv = u.inner(v) / uu, uw = u.inner(w) / uu;
    const Lanes vv = v.inner(v) / uu, vw = v.inner(w) / uu, spread = vv - uv * uv;
    const Lanes a = (vw - uv * uw) / spread, b = (uw * vv - uv * vw) / spread;
    const Mask oscillates = (spread > splat(kParallel) * vv) & (a * a + 4 * b < 0);
    return only(oscillates, ACA_EACH(exp, smaller((1 + a / (2 * b)) / splat(kGamma), Lanes{})));
  }

  Interval interval_;
  Evaluation calls_[kStages + 1];
  Derivative<> derivative_;
  Inverse inverse_;
  State slope_, drift_, jacobian_[kStates], increments_[kStages], of_increments_[kStages];
  Parameters error_of_p_;
  Vector<kSlots> scratch_;
};
