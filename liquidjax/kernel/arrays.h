// The rows of some sequences, as `swarm.data.arrays.Arrays` has them.
#pragma once

#include "matrix.h"

namespace kernel {

// `dt`, `mask` and `weight` may be null, and so may `lengths` if all are `longest`.
struct Arrays {
  Size longest, has_step_targets, features, columns, outputs;  // A target has `columns`.
  const Real *x, *dt;
  const bool* mask;
  const Real *y, *weight;
  const std::int32_t *starts, *unscored, *lengths;

  Size length(Size sequence) const { return lengths ? lengths[sequence] : longest; }
  bool is_visible(Size row) const { return !mask || mask[row]; }

  // How many of a sequence's steps are visible, from its step `first` on.
  Size visible(Size sequence, Size first = 0) const {
    Size steps = std::max<Size>(0, length(sequence) - first);
    if (!mask || !steps) return steps;
    const bool* own = mask + starts[sequence] + first;
    return std::count(own, own + steps, true);
  }
};

}  // namespace kernel
