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

namespace cfc {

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

constexpr Size whole_vectors(Size count) { return (count + kLanes - 1) / kLanes * kLanes; }

INLINED Vector load(const Real* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

INLINED void store(Real* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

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
INLINED Vector first_lanes(Size count, Vector vector, Real rest) {
  return lane_numbers<Vector>() < Real(count) ? vector : splat(rest);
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

// From e²ˣ − 1, which keeps its precision near zero.
INLINED Vector tanh(Vector x) {
  auto [power, excess] = split_exp(at_most(at_least(x + x, -40), 40));
  Vector less_one = power * excess + (power - 1);
  return less_one / (less_one + 2);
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

}  // namespace cfc
