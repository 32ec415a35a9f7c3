// The functions that Python calls. A pass covers the samples from `first` up to `last`.
#pragma once

#include <new>

#include "backward.hpp"
#include "forward.hpp"

enum Status { kDone, kInterrupted, kOutOfMemory };

// Runs `body` on a new worker, which is too large for a thread's stack. No exception leaves this.
template <class Worker, class Body, class... Arguments>
Status with_worker(Body body, const Arguments&... arguments) {
  Worker* worker = nullptr;
  Status status = kDone;
  try {
    worker = new Worker(arguments...);
    body(*worker);
  } catch (const Interrupted&) {
    status = kInterrupted;
  } catch (const std::bad_alloc&) {
    status = kOutOfMemory;
  }
  delete worker;
  return status;
}

#pragma GCC visibility push(default)
extern "C" {

Count problem_size() { return sizeof(Problem); }

Path* new_paths(Count samples) { return new (std::nothrow) Path[samples]; }
void free_paths(Path* paths) { delete[] paths; }
const double* step_times(const Path* paths, Count sample) { return paths[sample].times(); }
const double* chords(const Path* paths, Count sample) { return paths[sample].chords(); }

int solve(const Problem* problem, Path* paths, Count first, Count last, Count records,
          Real* outputs, Outcome* outcomes) {
  const auto body = [=](Forward& forward) {
    for (Count block = first; block < last; block += kLanes) forward.run(block);
  };
  return with_worker<Forward>(body, *problem, paths, records != 0, outputs, outcomes);
}

int pull_back(const Problem* problem, const Path* paths, Count first, Count last,
              const Real* of_outputs, const Count* reached, Effort* effort,
              const Gradients* gradients) {
  const auto body = [=](Backward& backward) {
    for (Count block = first; block < last; block += kLanes) backward.run(block, *gradients);
  };
  return with_worker<Backward>(body, *problem, paths, of_outputs, reached, effort);
}

// One evaluation at `z0`, and the pullback of `weights`, to compare with torch's.
int evaluate(const Problem* problem, const Real* times, const Real* weights, Real* slopes,
             Real* of_z) {
  struct Trial {
    Evaluation evaluation;
    Constants p;
    Parameters of_p;
    State z, slope, of_slope;
    Vector<kSlots> scratch;
  };
  return with_worker<Trial>([=](Trial& x) {
    for (Count first = 0; first < problem->samples; first += kLanes) {
      Lanes t{};
      for (int l = 0; l < kLanes; ++l) set_lane(t, l, times[problem->sample_in(first, l)]);
      problem->load_parameters(x.p, first);
      problem->load_states(x.z, problem->z0, first);
      problem->load_states(x.of_slope, weights, first);
      x.evaluation.run(x.p, t, x.z, x.slope);
      x.evaluation.pull(x.p, x.of_slope, x.z, x.of_p, x.scratch);
      for (int l = 0; l < kLanes && first + l < problem->samples; ++l) {
        x.slope.store_lane(l, slopes + (first + l) * kStates);
        x.z.store_lane(l, of_z + (first + l) * kStates);
      }
    }
  });
}
}
#pragma GCC visibility pop
