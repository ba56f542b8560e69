// Work on units, which lie along the lanes. A layer's maps lie side by side, with no gaps.
//
// The lanes past the last unit hold anything. No product reads them.
#pragma once

#include <array>

#include "matrix.h"

namespace kernel {

template <std::size_t kCount>
using Maps = std::array<Vector, kCount>;

template <std::size_t kCount>
INLINED Maps<kCount> load_maps(const Real* from, Size units) {
  Maps<kCount> maps;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kCount; ++i) maps[i] = load(from + i * units);
  return maps;
}

// A map's last vector spills over the start of the next map. So go through the units backwards,
// and the start is written after the spill.
template <std::size_t kCount>
INLINED void store_maps(Real* to, Size units, const Maps<kCount>& maps) {
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kCount; ++i) store(to + i * units, maps[i]);
}

// Calls `visit(row, unit)` for every vector of units, in the order that `store_maps` needs.
template <class Visit>
__attribute__((flatten)) inline void for_units(Size rows, Size units, Visit visit) {
  for (Size j = whole_vectors(units) - kLanes; j >= 0; j -= kLanes) {
    for (Size r = 0; r < rows; ++r) visit(r, j);
  }
}

// These two write whole vectors, so they spill past the last unit.
APART inline void fill(Matrix to, Size rows, Size units, Real value) {
  for_units(rows, units, [=](Size r, Size j) { store(to[r] + j, splat(value)); });
}

APART inline void copy(Matrix from, Size rows, Size units, Matrix to) {
  for_units(rows, units, [=](Size r, Size j) { store(to[r] + j, load(from[r] + j)); });
}

// to += a b, unit by unit.
APART inline void add_product(Matrix to, Matrix a, Matrix b, Size rows, Size units) {
  for_units(rows, units, [=](Size r, Size j) {
    store(to[r] + j, load(to[r] + j) + load(a[r] + j) * load(b[r] + j));
  });
}

// The chain rule: multiplies the first `units` columns of `slopes`, and no others, by those of `d`.
APART inline void chain(Matrix slopes, Matrix d, Size rows, Size units) {
  for_units(rows, units, [=](Size r, Size j) {
    Vector own = load(slopes[r] + j);
    store(slopes[r] + j, first_lanes(units - j, own * load(d[r] + j), own));
  });
}

}  // namespace kernel
