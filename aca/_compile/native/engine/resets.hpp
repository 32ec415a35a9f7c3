// The generated `on_jump`, for the lanes that have come to a reset. See `resets.py`.
//
// Its parameters differ from one index of `jump_t` to the next. Each index that is used has a
// *variant*, and one call serves the lanes that are due for the same variant.
#pragma once

#include "operations.hpp"

// Like `evaluate_slots` and `pull_slots`. The slots begin with the time and the state.
void evaluate_reset(const Lanes* __restrict p, const Real* s, Lanes* __restrict v);
void pull_reset(const Lanes* __restrict p, const Real* s, const Lanes* __restrict v,
                Lanes* __restrict g, Lanes* __restrict q);

class Resetter {
 public:
  static constexpr Count kNotDue = -1;

  explicit Resetter(const Problem& problem) : problem_(problem), resets_(problem.resets) {}

  // `due` has for each lane the number of the sample's reset that is due, if one is. This chooses
  // the lanes of the next call, and returns whether there are any.
  bool choose_lanes(Count first, const Count* due) {
    first_ = first;
    variant_ = kNotDue;
    chosen_ = times_ = Lanes{};
    for (int l = 0; l < kLanes; ++l) {
      if (due[l] == kNotDue) continue;
      const Count sample = problem_.sample_in(first, l);
      const Count variant = resets_.variants[sample * resets_.times.width + due[l]];
      if (variant_ == kNotDue) variant_ = variant;
      if (variant != variant_) continue;
      set_lane(chosen_, l, 1);
      set_lane(times_, l, problem_.spans[sample].direction * resets_.times.at(sample, due[l]));
    }
    return variant_ != kNotDue;
  }

  bool is_chosen(int l) const { return lane(chosen_, l) != 0; }

  // Resets z in the chosen lanes.
  void apply(State& z) {
    load_parameters();
    values_[0] = times_;
    for (int i = 0; i < kStates; ++i) values_[1 + i] = z[i];
    evaluate_reset(p_.at, shared_, values_.at);
    for (int i = 0; i < kStates; ++i) z[i] = choose(chosen_ != 0, values_[kResetResult + i], z[i]);
  }

  // After `apply`, pulls the cotangent back in the same lanes, and adds to the gradients.
  void pull(State& cotangent, Real* of_own, double* of_shared) {
    scratch_.clear();
    of_p_.clear();
    for (int i = 0; i < kStates; ++i) scratch_[kResetResult + i] = cotangent[i];
    pull_reset(p_.at, shared_, values_.at, scratch_.at, of_p_.at);
    for (int i = 0; i < kStates; ++i) {
      cotangent[i] = choose(chosen_ != 0, scratch_[1 + i], cotangent[i]);
    }
    for (int l = 0; l < kLanes; ++l) {
      if (!is_chosen(l)) continue;
      for (Count j = 0; j < resets_.own_count; ++j) {
        Lanes& of_parameter = of_p_.at[resets_.own_slots[j]];
        of_own[own_row(l) + j] = lane(of_parameter, l);
        set_lane(of_parameter, l, 0);
      }
      for (int i = 0; i < kResetParameters; ++i) of_shared[place(i)] += lane(of_p_[i], l);
    }
  }

 private:
  void load_parameters() {
    for (int i = 0; i < kResetParameters; ++i) p_[i] = splat(shared_[i] = resets_.shared[place(i)]);
    for (int l = 0; l < kLanes; ++l) {
      for (Count j = 0; j < resets_.own_count; ++j) {
        set_lane(p_.at[resets_.own_slots[j]], l, resets_.own[own_row(l) + j]);
      }
    }
  }

  Count place(int parameter) const {
    return resets_.places[variant_ * kResetParameters + parameter];
  }
  Count own_row(int l) const {
    return (variant_ * problem_.samples + problem_.sample_in(first_, l)) * resets_.own_count;
  }

  const Problem& problem_;
  const Resets& resets_;
  Count first_ = 0, variant_ = kNotDue;
  Lanes chosen_{}, times_{};
  Real shared_[kResetParameters];
  Vector<kResetParameters> p_, of_p_;
  Vector<kResetSlots> values_, scratch_;
};
