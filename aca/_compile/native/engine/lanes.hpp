// Numbers for several samples at once. With one lane they are plain floats.
//
// The generated source defines `Real`, `kLanes` and the sizes before it includes this file.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

// glibc has vector forms of these functions, but declares them only under -ffast-math.
#if defined(ACA_VECTOR_MATH) && !defined(__clang__)
#define ACA_VECTORIZED(name)                                           \
  extern "C" __attribute__((simd("notinbranch"))) double name(double); \
  extern "C" __attribute__((simd("notinbranch"))) float name##f(float);
ACA_VECTORIZED(exp)
ACA_VECTORIZED(exp2)
ACA_VECTORIZED(expm1)
ACA_VECTORIZED(log)
ACA_VECTORIZED(log2)
ACA_VECTORIZED(log10)
ACA_VECTORIZED(log1p)
ACA_VECTORIZED(sin)
ACA_VECTORIZED(cos)
ACA_VECTORIZED(tanh)
ACA_VECTORIZED(erf)
#endif

constexpr double kInfinity = std::numeric_limits<double>::infinity();

#if ACA_LANES == 1
using Lanes = Real;
inline Real lane(Lanes x, int) { return x; }
inline void set_lane(Lanes& x, int, double value) { x = static_cast<Real>(value); }
inline bool any(bool mask) { return mask; }
#else
using Lanes = Real __attribute__((vector_size(sizeof(Real) * kLanes)));
inline Real lane(Lanes x, int i) { return x[i]; }
inline void set_lane(Lanes& x, int i, double value) { x[i] = static_cast<Real>(value); }
inline bool any(decltype(Lanes{} < Lanes{}) mask) {
  bool found = false;
  for (int i = 0; i < kLanes; ++i) found |= mask[i] != 0;
  return found;
}
#endif

using Mask = decltype(Lanes{} < Lanes{});

inline Lanes splat(double x) { return static_cast<Real>(x) - Lanes{}; }
inline Lanes choose(Mask mask, Lanes a, Lanes b) {
#if ACA_LANES > 1 && defined(__SSE2__) && !defined(__AVX2__)
  // SSE2 cannot compare integers of 64 bits, and GCC 12 crashes when it optimises `?:` on those.
  return Lanes((mask & Mask(a)) | (~mask & Mask(b)));
#else
  return mask ? a : b;
#endif
}
inline Mask either(Mask a, Mask b) { return a | b; }
inline Mask both(Mask a, Mask b) { return a & b; }
inline Lanes magnitude(Lanes x) { return choose(x <= 0, 0 - x, x); }  // which makes 0 of -0

// As in torch, NaN wins.
inline Lanes larger(Lanes a, Lanes b) { return choose(either(a > b, a != a), a, b); }
inline Lanes smaller(Lanes a, Lanes b) { return choose(either(a < b, a != a), a, b); }

// A function of floats, applied to each lane.
template <class Function, class... Arguments>
inline Lanes each(Function function, Arguments... arguments) {
#if ACA_LANES == 1
  return function(arguments...);
#else
  Lanes result{};
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) result[i] = function(arguments[i]...);
  return result;
#endif
}
#define ACA_EACH(name, ...) each([](auto... x) { return std::name(x...); }, __VA_ARGS__)

// Σ x[i]·y[i]. The additions do not wait for one another, since they go to several sums.
template <int kSize, class T, class X, class Y>
inline T dot(const X* x, const Y* y) {
  constexpr int kSums = kSize < 16 ? 1 : 8, kWhole = kSize / kSums * kSums;
  T sums[kSums]{}, total{};
  for (int i = 0; i < kWhole; i += kSums) {
#pragma GCC unroll 8
    for (int j = 0; j < kSums; ++j) sums[j] += T(x[i + j]) * T(y[i + j]);
  }
  for (int i = kWhole; i < kSize; ++i) total += T(x[i]) * T(y[i]);
  for (const T& sum : sums) total += sum;
  return total;
}

// y += factor·x
template <int kSize, class T, class X>
inline void add_scaled(T* __restrict y, T factor, const X* __restrict x) {
  for (int i = 0; i < kSize; ++i) y[i] += factor * T(x[i]);
}

// An array with a lane for each sample.
template <int kSize>
struct Vector {
  Lanes at[kSize];

  Lanes& operator[](int i) { return at[i]; }
  const Lanes& operator[](int i) const { return at[i]; }

  void clear() {
    for (Lanes& x : at) x = Lanes{};
  }
  void add(Lanes factor, const Vector& x) { add_scaled<kSize>(at, factor, x.at); }
  void add(const Vector& x) { add(splat(1), x); }

  // Adds factor·Σ weights[j]·terms[j]. Terms whose weight is zero are not read.
  void add_sum(Lanes factor, const double* weights, const Vector* terms, int count) {
    for (int j = 0; j < count; ++j) {
      if (weights[j] != 0) add(factor * splat(weights[j]), terms[j]);
    }
  }
  void take_where(Mask mask, const Vector& x) {
    for (int i = 0; i < kSize; ++i) at[i] = choose(mask, x[i], at[i]);
  }
  void load_lane(int which, const Real* values) {
    for (int i = 0; i < kSize; ++i) set_lane(at[i], which, values[i]);
  }
  void store_lane(int which, Real* values) const {
    for (int i = 0; i < kSize; ++i) values[i] = lane(at[i], which);
  }
  void add_to_lane(int which, double factor, const Real* values) {
    const Real scale = static_cast<Real>(factor);
    for (int i = 0; i < kSize; ++i) set_lane(at[i], which, lane(at[i], which) + scale * values[i]);
  }
  Lanes inner(const Vector& x) const { return dot<kSize, Lanes>(at, x.at); }
  Lanes norm() const { return ACA_EACH(sqrt, inner(*this)); }
};

using State = Vector<kStates>;
using Parameters = Vector<kParameters>;

struct Constants : Parameters {
  const Real* shared;  // the same values without lanes, so that a layer's weights fit the cache
};
