// Matrices, and the one product that the forward pass, the backward pass and the gradient share.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"

namespace kernel {

// A view of rows that are `stride` numbers apart.
struct Matrix {
  Real* data = nullptr;
  Size stride = 0;

  Real* operator[](Size row) const { return data + row * stride; }
  Matrix from(Size row, Size column = 0) const { return {(*this)[row] + column, stride}; }
};

// A matrix with its own memory, which starts as zeros. A whole vector may be read or written at
// any of its columns, and just past the last.
class Buffer : public Matrix {
 public:
  Buffer() = default;
  // An odd number of vectors a row spreads a column over all the sets of a cache.
  APART Buffer(Size rows, Size columns) : vectors_(rows * ((columns / kLanes + 2) | 1)) {
    data = reinterpret_cast<Real*>(vectors_.data());
    stride = ((columns / kLanes + 2) | 1) * kLanes;
  }
  Buffer(Buffer&&) = default;
  Buffer& operator=(Buffer&&) = default;

 private:
  std::vector<Vector> vectors_;
};

// The part of a product that fits in the registers: so many rows of one panel of columns.
constexpr int kBlockRows = kRegisters / 4, kPanelVectors = 3, kColumnsAhead = 12;
constexpr Size kPanelColumns = kPanelVectors * kLanes;

// c = start + a b, for one panel. `a` is read through two strides, so it may be a transpose.
struct Product {
  const Real* a;
  Size a_row_stride, a_column_stride;
  Matrix b, start, c;
  Size depth;  // The columns of a, and the rows of b.
};

template <int kRows, int kVectors>
void multiply_block(const Product& p, Size row) {
  Vector sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) {
    sums[n / kVectors][n % kVectors] = load(p.start[row + n / kVectors] + n % kVectors * kLanes);
  }
  const Real *a = p.a + row * p.a_row_stride, *b = p.b.data;
  // A wide network does not fit a core's caches. So each block sends for a part of the next panel,
  // and for the later columns of a, which in a transpose lie too far apart to be foreseen.
  const Real* next = b + p.depth * (p.b.stride + row / kBlockRows % kPanelVectors * kLanes);
  for (Size k = p.depth; k > 0; --k, a += p.a_column_stride, b += p.b.stride, next += kLanes) {
    if constexpr (kRows == kBlockRows && kVectors == kPanelVectors) {
      __builtin_prefetch(next, 0, 2);
      __builtin_prefetch(a + kColumnsAhead * p.a_column_stride);
    }
#pragma GCC unroll 24
    for (int n = 0; n < kRows * kVectors; ++n) {
      int i = n / kVectors, j = n % kVectors;
      sums[i][j] += a[i * p.a_row_stride] * load(b + j * kLanes);
    }
  }
  Matrix c = p.c.from(row);
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) {
    store(c[n / kVectors] + n % kVectors * kLanes, sums[n / kVectors][n % kVectors]);
  }
}

template <int kVectors, int... kLess>
void multiply_rows(const Product& p, Size rows, std::integer_sequence<int, kLess...>) {
  static constexpr void (*kByRows[])(const Product&, Size) = {
      multiply_block<kLess + 1, kVectors>...};
  for (Size row = 0; row < rows;) {
    // A block of very few rows waits on its own sums, so the last two share theirs evenly.
    Size left = rows - row;
    Size count = left <= kBlockRows ? left : std::min<Size>(kBlockRows, (left + 1) / 2);
    kByRows[count - 1](p, row);
    row += count;
  }
}

APART inline void multiply(const Product& p, Size rows, Size columns) {
  constexpr auto sizes = std::make_integer_sequence<int, kBlockRows>();
  if (columns > 2 * kLanes) return multiply_rows<3>(p, rows, sizes);
  if (columns > kLanes) return multiply_rows<2>(p, rows, sizes);
  multiply_rows<1>(p, rows, sizes);
}

// A matrix kept as panels of columns, one after another, so that a product reads it in order.
// Its last panel is padded with zeros to whole vectors.
struct Panels {
  Size offset = 0, rows = 0, columns = 0;

  Size end() const { return offset + rows * whole_vectors(columns); }

  // Within `base`, the matrix from `column` to the end of that column's panel.
  Matrix at(Real* base, Size column) const {
    Size first = column / kPanelColumns * kPanelColumns;
    Size width = std::min(kPanelColumns, whole_vectors(columns) - first);
    return {base + offset + first * rows + (column - first), width};
  }
};

}  // namespace kernel
