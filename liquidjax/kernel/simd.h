// Vectors as wide as the processor's, and the elementary functions on them. NaN survives each one.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

namespace kernel {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

using Real = REAL;  // The build defines it as float or double.
using Size = std::int64_t;
constexpr bool kIsSingle = std::is_same_v<Real, float>;
using Word = std::conditional_t<kIsSingle, std::uint32_t, std::uint64_t>;
typedef Real Vector __attribute__((vector_size(kVectorBytes)));
typedef Word Words __attribute__((vector_size(kVectorBytes)));

constexpr int kLanes = kVectorBytes / sizeof(Real);
constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;

// For a function that must dissolve into its caller's loop, so that its vectors stay in registers.
#define INLINED inline __attribute__((always_inline))
// For a function that has many callers and gains nothing in them. The build is then much shorter.
#define APART __attribute__((noinline))

constexpr Size whole_vectors(Size count) { return (count + kLanes - 1) / kLanes * kLanes; }

// Unlike `memcpy`, a store of this type tells the compiler that no pointer or size has changed.
typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));

INLINED Vector load(const Real* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINED void store(Real* to, Vector vector) { *reinterpret_cast<Unaligned*>(to) = vector; }

INLINED Vector splat(Real value) { return value - Vector{}; }

template <class Lanes, int... kLane>
INLINED Lanes count_up(std::integer_sequence<int, kLane...>) {
  return Lanes{kLane...};
}

// 0, 1, 2, ...
template <class Lanes>
INLINED Lanes lane_numbers() {
  return count_up<Lanes>(std::make_integer_sequence<int, kLanes>());
}

// `vector` in the first `count` lanes, and `rest` in the others.
INLINED Vector first_lanes(Size count, Vector vector, Vector rest) {
  return lane_numbers<Vector>() < Real(count) ? vector : rest;
}

INLINED double sum(Vector vector) {
  double total = 0;
  for (int i = 0; i < kLanes; ++i) total += vector[i];
  return total;
}

// The lanes of a and b by turns, from each one's lane `kFirst` on.
template <int kFirst, int... kLane>
INLINED Vector interleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Words{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Interleaving the halves of a square log₂(lanes) times transposes it.
INLINED void transpose(Vector (&square)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  constexpr int kHalf = kLanes / 2;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vector mixed[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleave<0>(square[i], square[kHalf + i], lanes);
      mixed[2 * i + 1] = interleave<kHalf>(square[i], square[kHalf + i], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

INLINED Vector at_most(Vector x, Real most) { return x > most ? splat(most) : x; }
INLINED Vector at_least(Vector x, Real least) { return x < least ? splat(least) : x; }
INLINED Vector abs(Vector x) { return x < 0 ? -x : x; }

INLINED Vector sqrt(Vector x) {
  Vector root;
  for (int i = 0; i < kLanes; ++i) root[i] = std::sqrt(x[i]);
  return root;
}

constexpr Real kLn2 = 0.693147180559945309, kExponentBias = kIsSingle ? 127 : 1023;

// eˣ = power (1 + excess), where the power is the nearest one of two.
struct Exponential {
  Vector power, excess;
};

// Taylor's series of (eʳ − 1) / r, from its term in rᵏ⁻¹ on.
template <int k = 1>
INLINED Vector exp_series(Vector r, double factorial = 1) {
  if constexpr (k == (kIsSingle ? 6 : 13)) {
    return splat(1 / factorial);
  } else {
    return Real(1 / factorial) + r * exp_series<k + 1>(r, factorial * (k + 1));
  }
}

INLINED Exponential split_exp(Vector x) {
  // Adding this rounds to a whole number, and leaves it in the lowest bits as an exponent.
  constexpr Real kRounder = Real(Word{3} << (kMantissaBits - 1)) + kExponentBias;
  Vector rounded = x * (1 / kLn2) + kRounder;
  Vector r = x - (rounded - kRounder) * kLn2;
  return {(Vector)((Words)rounded << kMantissaBits), r * exp_series(r)};
}

// At the two limits the power is exactly zero, and infinity.
INLINED Vector exp(Vector x) {
  x = at_most(at_least(x, -kExponentBias * kLn2), (kExponentBias + 1) * kLn2);
  auto [power, excess] = split_exp(x);
  return power * (1 + excess);
}

INLINED Vector sigmoid(Vector x) { return 1 / (1 + exp(-x)); }

// eˣ − 1, which keeps its precision near zero. An x beyond ±40 counts as that.
INLINED Vector expm1(Vector x) {
  auto [power, excess] = split_exp(at_most(at_least(x, -40), 40));
  return power * excess + (power - 1);
}

INLINED Vector tanh(Vector x) {
  Vector less_one = expm1(x + x);
  return less_one / (less_one + 2);
}

// Taylor's series of cos r if k is 0, or of sin(r) / r if it is 1, given r².
template <int k>
INLINED Vector wave_series(Vector square, double coefficient = 1) {
  if constexpr (k >= (kIsSingle ? 12 : 22)) {
    return splat(coefficient);
  } else {
    double next = -coefficient / ((k + 1) * (k + 2));
    return Real(coefficient) + square * wave_series<k + 2>(square, next);
  }
}

struct Wave {
  Vector sine, cosine;
};

// Of x less the nearest multiple of π, so both may have the wrong sign, and a product never has.
INLINED Wave half_turn(Vector x) {
  constexpr long double kPi = 3.14159265358979323846264338327950288L;
  constexpr Real kRounder = Real(Word{3} << (kMantissaBits - 1));
  Vector turns = (x * Real(1 / kPi) + kRounder) - kRounder;
  Vector r = x - turns * Real(kPi) - turns * Real(kPi - Real(kPi));
  r = at_most(at_least(r, -2), 2);  // An x too large to have a fraction must not overflow.
  return {r * wave_series<1>(r * r), wave_series<0>(r * r)};
}

// In single precision, formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
INLINED Vector erf(Vector x) {
  if constexpr (kIsSingle) {
    Vector t = 1 / (1 + Real(0.3275911) * abs(x)), tail = {};
    for (Real a : {1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592}) {
      tail = (tail + a) * t;
    }
    Vector size = 1 - tail * exp(-x * x);
    return x < 0 ? -size : size;
  }
  for (int i = 0; i < kLanes; ++i) x[i] = std::erf(x[i]);
  return x;
}

// While it lives, this thread takes subnormal numbers for zero, as XLA does. They are very slow.
class FlushToZero {
 public:
  FlushToZero() : saved_(read()) { write(saved_ | kBits); }
  ~FlushToZero() { write(saved_); }

 private:
  std::uint64_t saved_;
#if defined(__SSE__)
  static constexpr std::uint64_t kBits = 0x8040;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kBits = 1 << 24;
  static std::uint64_t read() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr std::uint64_t kBits = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t) {}
#endif
};

}  // namespace kernel
