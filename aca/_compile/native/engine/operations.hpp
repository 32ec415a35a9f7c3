// The operations that a generated field is made of, each with its value and its pullback.
//
// The pullbacks are templates over the number type. With dual numbers the same code gives a column
// of the Jacobian, and the derivative of a pullback.
#pragma once

#include <type_traits>

#include "lanes.hpp"

// A value, and its derivative in one direction.
struct Dual {
  Lanes value{}, tangent{};

  Dual() = default;
  explicit Dual(Lanes constant) : value(constant) {}
  Dual(Lanes x, Lanes dx) : value(x), tangent(dx) {}

  Dual operator-() const { return {-value, -tangent}; }
  Dual operator+(Dual b) const { return {value + b.value, tangent + b.tangent}; }
  Dual operator-(Dual b) const { return {value - b.value, tangent - b.tangent}; }
  Dual operator*(Dual b) const { return {value * b.value, tangent * b.value + value * b.tangent}; }
  Dual operator/(Dual b) const {
    const Lanes quotient = value / b.value;
    return {quotient, (tangent - quotient * b.tangent) / b.value};
  }
  void operator+=(Dual b) { *this = *this + b; }
};

inline Lanes primal(Lanes x) { return x; }
inline Lanes primal(Dual x) { return x.value; }
inline Dual choose(Mask mask, Dual a, Dual b) {
  return {choose(mask, a.value, b.value), choose(mask, a.tangent, b.tangent)};
}

// x where the mask is set, and zero elsewhere, even if x is infinite there.
template <class T>
inline T only(Mask mask, T x) {
  return choose(mask, x, T{});
}

template <class Operation, class... Operands>
inline Lanes apply(Lanes x, Operands... others) {
  return Operation::value(x, others...);
}

// For a function of one number, a tangent is pushed forward just as a cotangent is pulled back.
template <class Operation>
inline Dual apply(Dual x) {
  const Lanes y = Operation::value(x.value);
  return {y, only(x.tangent != 0, Operation::pull_0(x.value, y, x.tangent))};
}

template <class Operation>
inline Dual apply(Dual a, Dual b) {
  const Lanes y = Operation::value(a.value, b.value);
  return {y, only(a.tangent != 0, Operation::pull_0(a.value, b.value, y, a.tangent)) +
                 only(b.tangent != 0, Operation::pull_1(a.value, b.value, y, b.tangent))};
}

template <class Operation>
inline Dual apply(Dual a, Dual b, Dual c) {
  const Lanes y = Operation::value(a.value, b.value, c.value);
  return {y, only(a.tangent != 0, Operation::pull_0(a.value, b.value, c.value, y, a.tangent)) +
                 only(b.tangent != 0, Operation::pull_1(a.value, b.value, c.value, y, b.tangent)) +
                 only(c.tangent != 0, Operation::pull_2(a.value, b.value, c.value, y, c.tangent))};
}

// In the tables below, y is the result and g its cotangent. The formulas are torch's own, in its
// order of operations, so that they overflow and give NaN where torch's do.
#define ACA_UNUSED [[maybe_unused]]
#define ACA_PULLBACK(name, result, ...)                        \
  template <class T>                                           \
  static T name(__VA_ARGS__, ACA_UNUSED T y, ACA_UNUSED T g) { \
    ACA_UNUSED const T zero{}, one(splat(1));                  \
    return result;                                             \
  }
#define ACA_UNARY(Name, result, of_x)              \
  struct Name {                                    \
    static Lanes value(Lanes x) { return result; } \
    ACA_PULLBACK(pull_0, of_x, ACA_UNUSED T x)     \
  };
#define ACA_BINARY(Name, result, of_a, of_b)                                      \
  struct Name {                                                                   \
    static Lanes value(ACA_UNUSED Lanes a, ACA_UNUSED Lanes b) { return result; } \
    ACA_PULLBACK(pull_0, of_a, ACA_UNUSED T a, ACA_UNUSED T b)                    \
    ACA_PULLBACK(pull_1, of_b, ACA_UNUSED T a, ACA_UNUSED T b)                    \
  };
#define ACA_TERNARY(Name, result, of_a, of_b, of_c)                            \
  struct Name {                                                                \
    static Lanes value(Lanes a, Lanes b, Lanes c) { return result; }           \
    ACA_PULLBACK(pull_0, of_a, ACA_UNUSED T a, ACA_UNUSED T b, ACA_UNUSED T c) \
    ACA_PULLBACK(pull_1, of_b, ACA_UNUSED T a, ACA_UNUSED T b, ACA_UNUSED T c) \
    ACA_PULLBACK(pull_2, of_c, ACA_UNUSED T a, ACA_UNUSED T b, ACA_UNUSED T c) \
  };

// The cotangent of the larger of two numbers. Equal ones share it.
template <class T>
inline T if_larger(T a, T b, T g) {
  return choose(primal(a) == primal(b), g * T(splat(0.5)), only(primal(a) > primal(b), g));
}

// The cotangent of an angle, shared out by the square of the radius. The origin gets none.
template <class T>
inline T per_square(T a, T b, T share) {
  const T square = a * a + b * b;
  return only(primal(square) != 0, share * (T(splat(1)) / square));
}

// Python's a % b. It is exact, where a - floor(a / b)·b is not: 1 / 0.1 rounds up to 10.
inline Lanes modulo(Lanes a, Lanes b) {
  const Lanes rest = ACA_EACH(fmod, a, b);
  return choose(both(rest != 0, (rest < 0) != (b < 0)), rest + b, rest);
}

// Python's a // b, which goes with `modulo`.
inline Lanes floor_quotient(Lanes a, Lanes b) {
  const Lanes rest = ACA_EACH(fmod, a, b);
  const Lanes step = only(both(rest != 0, (rest < 0) != (b < 0)), splat(1));
  const Lanes nearly_whole = (a - rest) / b - step;
  const Lanes whole = ACA_EACH(floor, nearly_whole);
  return choose(b == 0, a / b, whole + only(nearly_whole - whole > splat(0.5), splat(1)));
}

// A whole power by products.
template <int kExponent>
struct Power {
  static Lanes value(ACA_UNUSED Lanes x) {
    if constexpr (kExponent < 0) {
      return 1 / Power<-kExponent>::value(x);
    } else if constexpr (kExponent > 0) {
      return x * Power<kExponent - 1>::value(x);
    } else {
      return splat(1);
    }
  }
  template <class T>
  static T pull_0(ACA_UNUSED T x, T, ACA_UNUSED T g) {
    if constexpr (kExponent == 0) {
      return T{};
    } else {
      return g * (T(splat(kExponent)) * apply<Power<kExponent - 1>>(x));
    }
  }
};

struct Cos;
struct Cosh;
const double kTwoOverRootPi = 2 / std::sqrt(std::acos(-1.0));
const double kLogTwo = std::log(2.0);
const double kLogTen = std::log(10.0);

// clang-format off
ACA_UNARY(Copy,    x,                                  g)
ACA_UNARY(Detach,  x,                                  zero)
ACA_UNARY(Neg,     -x,                                 -g)
ACA_UNARY(Floor,   ACA_EACH(floor, x),                 zero)
ACA_UNARY(Sign,    only(x > 0, splat(1)) - only(x < 0, splat(1)), zero)
ACA_UNARY(Abs,     magnitude(x),                       g * apply<Sign>(x))
ACA_UNARY(Relu,    larger(x, Lanes{}),                 only(primal(y) > 0, g))
ACA_UNARY(Sqrt,    ACA_EACH(sqrt, x),                  g / (y + y))
ACA_UNARY(Rsqrt,   1 / ACA_EACH(sqrt, x),              T(splat(-0.5)) * g * (y * y * y))
ACA_UNARY(Exp2,    ACA_EACH(exp2, x),                  g * y * T(splat(kLogTwo)))
ACA_UNARY(Log2,    ACA_EACH(log2, x),                  g / (x * T(splat(kLogTwo))))
ACA_UNARY(Log10,   ACA_EACH(log10, x),                 g / (x * T(splat(kLogTen))))
ACA_UNARY(Exp,     ACA_EACH(exp, x),                   g * y)
ACA_UNARY(Expm1,   ACA_EACH(expm1, x),                 g * (y + one))
ACA_UNARY(Log,     ACA_EACH(log, x),                   g / x)
ACA_UNARY(Log1p,   ACA_EACH(log1p, x),                 g / (x + one))
ACA_UNARY(Sigmoid, 1 / (1 + ACA_EACH(exp, -x)),        g * y * (one - y))
ACA_UNARY(Sin,     ACA_EACH(sin, x),                   g * apply<Cos>(x))
ACA_UNARY(Cos,     ACA_EACH(cos, x),                   -g * apply<Sin>(x))
ACA_UNARY(Tan,     ACA_EACH(tan, x),                   g * (one + y * y))
ACA_UNARY(Asin,    ACA_EACH(asin, x),                  g / apply<Sqrt>(one - x * x))
ACA_UNARY(Acos,    ACA_EACH(acos, x),                  -g / apply<Sqrt>(one - x * x))
ACA_UNARY(Atan,    ACA_EACH(atan, x),                  g / (one + x * x))
ACA_UNARY(Sinh,    ACA_EACH(sinh, x),                  g * apply<Cosh>(x))
ACA_UNARY(Cosh,    ACA_EACH(cosh, x),                  g * apply<Sinh>(x))
ACA_UNARY(Tanh,    ACA_EACH(tanh, x),                  g * (one - y * y))
ACA_UNARY(Asinh,   ACA_EACH(asinh, x),                 g / apply<Sqrt>(one + x * x))
ACA_UNARY(Erf,     ACA_EACH(erf, x),                   g * T(splat(kTwoOverRootPi)) * apply<Exp>(-x * x))

ACA_BINARY(Add,     a + b,                   g,                                g)
ACA_BINARY(Sub,     a - b,                   g,                                -g)
ACA_BINARY(Mul,     a * b,                   g * b,                            g * a)
ACA_BINARY(Div,     a / b,                   g / b,                            -g * (y / b))
ACA_BINARY(Atan2,   ACA_EACH(atan2, a, b),   per_square(a, b, g * b),          per_square(a, b, -g * a))
ACA_BINARY(Hypot,   ACA_EACH(hypot, a, b),   g * (a / y),                      g * (b / y))
ACA_BINARY(FloorDiv, floor_quotient(a, b),   zero,                             zero)
ACA_BINARY(Modulo,  modulo(a, b),            g,                                -g * apply<FloorDiv>(a, b))
ACA_BINARY(Maximum, larger(a, b),            if_larger(a, b, g),               if_larger(b, a, g))
ACA_BINARY(Minimum, smaller(a, b),           if_larger(b, a, g),               if_larger(a, b, g))
ACA_BINARY(AtLeast, larger(a, b),            only(primal(a) >= primal(b), g),  only(primal(a) < primal(b), g))
ACA_BINARY(AtMost,  smaller(a, b),           only(primal(a) <= primal(b), g),  only(primal(a) > primal(b), g))
ACA_BINARY(Less,    only(a < b, splat(1)),   zero,                             zero)
ACA_BINARY(Equal,   only(a == b, splat(1)),  zero,                             zero)
ACA_BINARY(Pow,     ACA_EACH(pow, a, b),
           only(primal(b) != 0, g * (b * apply<Pow>(a, b - one))),
           g * only(either(primal(a) != 0, primal(b) < 0), y * apply<Log>(a)))
// Zero, whose derivative by a is b.
ACA_BINARY(Slope,   Lanes{},                 g * b,                            zero)

ACA_TERNARY(Where,  choose(a != 0, b, c),    zero,  only(primal(a) != 0, g),  only(primal(a) == 0, g))
// clang-format on

template <class T, class X>
inline T widened(X x) {
  if constexpr (std::is_same_v<X, Real>) {
    return T(x - Lanes{});
  } else {
    return T(x);
  }
}

// y += a·b for one row a, where element (k, j) of b lies at k·kDown + j·kAcross. With lanes,
// nothing is gained from neighbours in memory, so a few sums at a time stay in registers.
template <int kInner, int kColumns, int kDown, int kAcross, class T, class A, class B>
inline void add_row_product(T* __restrict y, const A* a, const B* b) {
  constexpr int kSums = kColumns % 8 == 0 ? 8 : kColumns % 2 == 0 ? 2 : 1;
  for (int first = 0; first < kColumns; first += kSums, b += kSums * kAcross) {
    T sums[kSums]{};
    for (int k = 0; k < kInner; ++k) {
#pragma GCC unroll 8
      for (int j = 0; j < kSums; ++j) sums[j] += T(a[k]) * widened<T>(b[k * kDown + j * kAcross]);
    }
    for (int j = 0; j < kSums; ++j) y[first + j] += sums[j];
  }
}

// y = a·b, where a has kRows rows and kInner columns. If `kTransposed`, b is stored by columns.
template <int kRows, int kInner, int kColumns, bool kTransposed>
struct Product {
  static constexpr int kDown = kTransposed ? 1 : kColumns, kAcross = kTransposed ? kInner : 1;

  template <class T, class A, class B>
  static void value(const A* a, const B* b, T* y) {
    for (int i = 0; i < kRows; ++i, a += kInner, y += kColumns) {
      if constexpr (kLanes > 1) {
        for (int j = 0; j < kColumns; ++j) y[j] = T{};
        add_row_product<kInner, kColumns, kDown, kAcross>(y, a, b);
      } else if constexpr (kTransposed) {
        for (int j = 0; j < kColumns; ++j) y[j] = dot<kInner, T>(a, b + j * kInner);
      } else {
        for (int j = 0; j < kColumns; ++j) y[j] = T{};
        for (int k = 0; k < kInner; ++k) add_scaled<kColumns>(y, T(a[k]), b + k * kColumns);
      }
    }
  }

  template <class T, class B>
  static void pull_0(T* of_a, const B* b, const T* g) {
    for (int i = 0; i < kRows; ++i, of_a += kInner, g += kColumns) {
      if constexpr (kLanes > 1) {
        add_row_product<kColumns, kInner, kAcross, kDown>(of_a, g, b);
      } else if constexpr (kTransposed) {
        for (int j = 0; j < kColumns; ++j) add_scaled<kInner>(of_a, g[j], b + j * kInner);
      } else {
        for (int k = 0; k < kInner; ++k) of_a[k] += dot<kColumns, T>(g, b + k * kColumns);
      }
    }
  }

  template <class T, class A>
  static void pull_1(T* of_b, const A* a, const T* g) {
    for (int i = 0; i < kRows; ++i, a += kInner, g += kColumns) {
      if constexpr (kTransposed) {
        for (int j = 0; j < kColumns; ++j) add_scaled<kInner>(of_b + j * kInner, g[j], a);
      } else {
        for (int k = 0; k < kInner; ++k) add_scaled<kColumns>(of_b + k * kColumns, T(a[k]), g);
      }
    }
  }

  // `pull_1` for several evaluations, whose a and g begin at these slots of their `values` and
  // `cotangents`. A layer's gradient may not fit the cache, so it is gone through only once.
  template <int kCalls, class T>
  static void pull_weights(T* __restrict of_b, const T* const* values, int a,
                           const T* const* cotangents, int g) {
    constexpr int kOuter = kTransposed ? kColumns : kInner, kRun = kTransposed ? kInner : kColumns;
    for (int i = 0; i < kRows; ++i, a += kInner, g += kColumns) {
      for (int m = 0; m < kOuter; ++m) {
        T factors[kCalls];
        const T* runs[kCalls];
        for (int c = 0; c < kCalls; ++c) {
          factors[c] = kTransposed ? cotangents[c][g + m] : values[c][a + m];
          runs[c] = kTransposed ? values[c] + a : cotangents[c] + g;
        }
        for (int n = 0; n < kRun; ++n) {
          T sum = of_b[m * kRun + n];
          for (int c = 0; c < kCalls; ++c) sum += factors[c] * runs[c][n];
          of_b[m * kRun + n] = sum;
        }
      }
    }
  }
};
