// Stands in for `exports.hpp`, and calls a generated field as the steppers do, without any loop.
#pragma once

#include <memory>

struct Trial {
  Constants p;
  Parameters of_p;
  State z, weights, direction, value, pullback, tangent, second;
  Vector<kSlots> scratch;
  Evaluation evaluation;
  Derivative<> derivative;
};

// `given` has three tables: the points, the weights and the directions. `found` gets four: the
// values, the pullbacks of the weights, the derivatives in the directions, and their pullbacks.
extern "C" [[gnu::visibility("default")]] void differentiate(Count rows, const Real* constants,
                                                             const Real* given, Real* found) {
  for (Count first = 0; first < rows; first += kLanes) {
    const auto trial = std::make_unique<Trial>();
    Trial& x = *trial;
    x.p.shared = constants;
    for (int i = 0; i < kParameters; ++i) x.p[i] = splat(constants[i]);
    for (int l = 0; l < kLanes && first + l < rows; ++l) {
      Count table = 0;
      for (State* input : {&x.z, &x.weights, &x.direction}) {
        input->load_lane(l, given + (table++ * rows + first + l) * kStates);
      }
    }
    x.evaluation.run(x.p, Lanes{}, x.z, x.value);
    x.evaluation.pull(x.p, x.weights, x.pullback, x.of_p, x.scratch);
    x.derivative.run(x.p, Lanes{}, x.z, Lanes{}, x.direction);
    for (int i = 0; i < kStates; ++i) x.tangent[i] = x.derivative[i];
    x.derivative.pull(x.p, x.weights, x.second, x.of_p);
    for (int l = 0; l < kLanes && first + l < rows; ++l) {
      Count table = 0;
      for (const State* result : {&x.value, &x.pullback, &x.tangent, &x.second}) {
        result->store_lane(l, found + (table++ * rows + first + l) * kStates);
      }
    }
  }
}
