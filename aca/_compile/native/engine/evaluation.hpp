// One evaluation of the generated field, which keeps its values for the pullback.
//
// The field works on an array of slots: first the time, then the state, and somewhere the slope.
#pragma once

#include "operations.hpp"

template <class T>
void evaluate_slots(const Lanes* __restrict p, const Real* s, T* __restrict v);
// Adds to the cotangents of the slots in `g`, and to those of the parameters in `q`.
template <class T>
void pull_slots(const Lanes* __restrict p, const Real* s, const T* __restrict v, T* __restrict g,
                T* __restrict q);
// Afterwards, adds what that leaves out: the gradients of the weights, for so many evaluations.
template <int kCalls, class T>
void pull_weights(const T* const* v, const T* const* g, T* __restrict q);

class Evaluation {
 public:
  void run(const Constants& p, Lanes t, const State& z, State& slope) {
    values_[0] = t;
    for (int i = 0; i < kStates; ++i) values_[1 + i] = z[i];
    evaluate_slots(p.at, p.shared, values_.at);
    for (int i = 0; i < kStates; ++i) slope[i] = values_[kSlope + i];
  }

  // Sets the cotangent of z, and adds to that of the parameters.
  void pull(const Constants& p, const State& of_slope, State& of_z, Parameters& of_p,
            Vector<kSlots>& scratch) const {
    pull_but_weights(p, of_slope, of_z, of_p, scratch);
    add_weight_gradients<1>(this, &scratch, of_p);
  }

  // Leaves in `scratch` what `add_weight_gradients` needs.
  void pull_but_weights(const Constants& p, const State& of_slope, State& of_z, Parameters& of_p,
                        Vector<kSlots>& scratch) const {
    scratch.clear();
    for (int i = 0; i < kStates; ++i) scratch[kSlope + i] = of_slope[i];
    pull_slots(p.at, p.shared, values_.at, scratch.at, of_p.at);
    for (int i = 0; i < kStates; ++i) of_z[i] = scratch[1 + i];
  }

  template <int kCalls>
  static void add_weight_gradients(const Evaluation* calls, const Vector<kSlots>* scratches,
                                   Parameters& of_p) {
    const Lanes *values[kCalls], *cotangents[kCalls];
    for (int c = 0; c < kCalls; ++c) {
      values[c] = calls[c].values_.at;
      cotangents[c] = scratches[c].at;
    }
    pull_weights<kCalls>(values, cotangents, of_p.at);
  }

 private:
  Vector<kSlots> values_;
};

// The derivative of the slope in a direction (dt, dz).
template <class D = Dual>  // a template, so that only the methods that use it have it compiled
class Derivative {
 public:
  void run(const Constants& p, Lanes t, const State& z, Lanes dt, const State& dz) {
    values_[0] = {t, dt};
    for (int i = 0; i < kStates; ++i) values_[1 + i] = {z[i], dz[i]};
    evaluate_slots(p.at, p.shared, values_);
  }

  Lanes operator[](int i) const { return values_[kSlope + i].tangent; }

  // Adds to both cotangents. By the symmetry of second derivatives, pulling back through the
  // derivative is differentiating the pullback.
  void pull(const Constants& p, const State& of_result, State& of_z, Parameters& of_p) {
    for (D& x : cotangents_) x = {};
    for (D& x : of_parameters_) x = {};
    for (int i = 0; i < kStates; ++i) cotangents_[kSlope + i].value = of_result[i];
    pull_slots(p.at, p.shared, values_, cotangents_, of_parameters_);
    const D *values = values_, *cotangents = cotangents_;
    pull_weights<1>(&values, &cotangents, of_parameters_);
    for (int i = 0; i < kStates; ++i) of_z[i] += cotangents_[1 + i].tangent;
    for (int i = 0; i < kParameters; ++i) of_p[i] += of_parameters_[i].tangent;
  }

 private:
  D values_[kSlots], cotangents_[kSlots], of_parameters_[kParameters];
};
