// What is to be run, as `network.py` describes it: one network, or the average of several.
#pragma once

#include "equations.h"

namespace kernel {

// An affine map of `[x, z]`: `features` of its cell's input, then `inputs` other numbers.
struct LayerSpec {
  Size features, inputs, outputs;
  Size unbiased;  // Its first so many outputs have no bias.
  Size pulled;    // Its first so many features need a gradient.
  Size shrunk;    // `input_l1` shrinks its first so many rows of weights.
};

// A tensor, which lies in JAX's flat vector from `start` on, and in a layer's matrix from `row`
// and `column` on. That matrix has the bias as its first row, then one for each feature and input.
struct Block {
  Size layer, row, column, rows, columns, start;
};

struct CellSpec {
  enum Kind : Size { kCfc, kGru, kLstm, kGruD, kStateSpace } kind;
  Size features, hidden;
  double dropout, dt_zero, time_scale;
  // A CfC's.
  Mode mode;
  Activation activation;
  Size depth, width, has_memory;
  double gain, tau_min, tau_max;
  // GRU-D's channels that have gaps.
  Size gappy;
  // The state-space cell's decays, then its frequencies, then its steps, before any learning.
  const Real* first_modes;

  Real elapsed(Real dt) const {
    return (dt < Real(dt_zero) / 1000 ? Real(dt_zero) : dt) / Real(time_scale);
  }
};

// So many cells in series, and a readout.
struct ChainSpec {
  Size cells, is_pooled;
};

// The matrix at `start` of the frozen weights gains `scale A B`. A is at `a` of the weights that
// are trained, and B at `b`.
struct Update {
  Size start, rows, columns, rank, a, b;
  double scale;
};

template <class Item>
struct List {
  const Item* items;
  Size count;

  const Item* begin() const { return items; }
  const Item* end() const { return items + count; }
};

// The cells are those of each chain in turn. The layers are those of each of its cells in turn, in
// the order that the cell's own file gives, and then its readout. Only an adapter has `updates`.
struct Spec {
  List<ChainSpec> chains;
  List<CellSpec> cells;
  List<LayerSpec> layers;
  List<Block> blocks;
  List<Update> updates;
  List<Real> frozen;
};

}  // namespace kernel
