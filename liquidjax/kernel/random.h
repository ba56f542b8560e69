// JAX's random numbers, so that both backends start from the same weights and drop the same units.
#pragma once

#include "simd.h"

namespace kernel {

typedef std::uint32_t Counters __attribute__((vector_size(4 * kLanes)));

template <class Bits>
struct Pair {
  Bits first, second;
};
using Key = Pair<std::uint32_t>;

// Threefry-2×32 with 20 rounds (Salmon et al. 2011), of the block (0, counter).
template <class Bits>
INLINED Pair<Bits> threefry(Key key, Bits counter) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const std::uint32_t keys[] = {key.first, key.second, key.first ^ key.second ^ 0x1BD11BDA};
  Bits x = Bits{} + keys[0], y = counter + keys[1];
#pragma GCC unroll 20
  for (std::uint32_t round = 0; round < 20; ++round) {
    int rotation = kRotations[round % 8];
    x += y;
    y = (y << rotation | y >> (32 - rotation)) ^ x;
    if (std::uint32_t n = round / 4 + 1; round % 4 == 3) {
      x += keys[n % 3];
      y += keys[(n + 1) % 3] + n;
    }
  }
  return {x, y};
}

inline Key fold_in(Key key, std::uint32_t data) { return threefry(key, data); }

// A vector of `jax.random.uniform(key, (n,))`, from its element `first` on.
INLINED Vector uniform(Key key, Size first) {
  auto [x, y] = threefry(key, lane_numbers<Counters>() + std::uint32_t(first));
  Words high = __builtin_convertvector(x, Words), low = __builtin_convertvector(y, Words);
  constexpr int kBits = 8 * sizeof(Word);
  Words bits = (high << (kBits - 32)) ^ low;
  return (Vector)(bits >> (kBits - kMantissaBits) | (Words)splat(1)) - 1;
}

}  // namespace kernel
