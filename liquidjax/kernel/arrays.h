// The rows of some sequences, as `swarm.data.arrays.Arrays` has them.
#pragma once

#include "matrix.h"

namespace cfc {

// `dt`, `mask` and `weight` may be null, and so may `lengths` if all are `longest`.
struct Arrays {
  Size longest, has_step_targets, features, columns, outputs;  // A target has `columns`.
  const Real *x, *dt;
  const bool* mask;
  const Real *y, *weight;
  const std::int32_t *starts, *unscored, *lengths;

  Size length(Size sequence) const { return lengths ? lengths[sequence] : longest; }
};

}  // namespace cfc
