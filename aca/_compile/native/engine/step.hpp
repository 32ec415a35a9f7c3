// What a stepper gives to the two passes, whatever its method is.
#pragma once

#include "control.hpp"
#include "evaluation.hpp"

// z(θ) = z0 + Σ b_i(θ)·terms[i]
struct Interpolant {
  State z0, terms[kTerms];

  static double weight(int term, double theta) {
    double sum = 0;
    for (int power = kDegree - 1; power >= 0; --power) sum = (sum + kDense[power][term]) * theta;
    return sum;
  }

  static double rate(int term, double theta) {
    double sum = 0;
    for (int power = kDegree; power > 0; --power)
      sum = sum * theta + power * kDense[power - 1][term];
    return sum;
  }

  void read(int l, double theta, Real* z) const {
    z0.store_lane(l, z);
    for (int term = 0; term < kTerms; ++term) {
      const Real b = static_cast<Real>(weight(term, theta));
      for (int i = 0; i < kStates; ++i) z[i] += b * lane(terms[term][i], l);
    }
  }

  // The transpose of `read`, for an interpolant that holds cotangents.
  void add_reading(int l, double theta, const Real* of_z) {
    z0.add_to_lane(l, 1, of_z);
    for (int term = 0; term < kTerms; ++term) terms[term].add_to_lane(l, weight(term, theta), of_z);
  }

  void clear() {
    z0.clear();
    for (State& term : terms) term.clear();
  }
};

// The result of a step's pullback, and what shows its error. See `refine/estimators.py`.
struct Pulled {
  State cotangent;
  Parameters gradient;
  Lanes error, roughness;
  Parameters shares, share_errors;  // by watched gradient
};

// The size of each watched gradient's part of x.
inline void group_sizes(const Problem& problem, const Parameters& x, Parameters& sizes) {
  for (Count j = 0; j < problem.group_count; ++j) sizes.at[j] = Lanes{};
  for (int i = 0; i < kParameters; ++i) {
    if (problem.groups[i] >= 0) sizes.at[problem.groups[i]] += x[i] * x[i];
  }
  for (Count j = 0; j < problem.group_count; ++j) sizes.at[j] = ACA_EACH(sqrt, sizes.at[j]);
}
