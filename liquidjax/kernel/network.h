// A network's layers, and its weights in the order in which products read them.
#pragma once

#include "equations.h"
#include "matrix.h"

namespace cfc {

// An affine map of `[x, z]`: `features` of the step's input, then `inputs` units. The last three
// fields say where its tensors start in JAX's flat vector of weights.
struct LayerSpec {
  Size features, inputs, outputs;
  Size bias_at, features_at, inputs_at;
};

// `layers` are in the order in which they run: mixed memory's, the backbone's, the heads, the level
// and leak of mode "pure", and the readout.
struct Spec {
  Mode mode;
  Activation activation;
  Size features, hidden, depth, width, has_memory, is_pooled;
  double gain, dropout, tau_min, tau_max, dt_zero, time_scale;
  Size layer_count;
  const LayerSpec* layers;
};

// Its matrix has the bias as its first row, then a row for each feature and input.
struct Layer : LayerSpec {
  Panels matrix, transposed;  // Only the inputs' rows are transposed, since x needs no gradient.
};

class Network : public Spec {
 public:
  std::vector<Layer> all;
  Size size = 0;  // Of the weights in panels. A gradient and the optimizer's moments are alike.
  Buffer weights;

  Network(const Spec& spec, Real* flat) : Spec(spec) {
    Size transposed_size = 0;
    for (Size i = 0; i < layer_count; ++i) {
      const LayerSpec& layer = layers[i];
      Panels matrix{size, 1 + layer.features + layer.inputs, layer.outputs};
      Panels transposed{transposed_size, whole_vectors(layer.outputs), layer.inputs};
      all.push_back({layer, matrix, transposed});
      size = matrix.end();
      transposed_size = transposed.end();
    }
    weights = packed(flat);
    transposed_ = Buffer(1, transposed_size);
  }

  Size first() const { return has_memory; }
  Size heads() const { return first() + depth; }
  Size level() const { return heads() + 1; }
  Size leak() const { return heads() + 2; }
  Size readout() const { return layer_count - 1; }

  Buffer packed(Real* flat) const {
    Buffer panels(1, size);
    copy(flat, panels.data, true);
    return panels;
  }

  void unpack(const Matrix& panels, Real* flat) const { copy(flat, panels.data, false); }

  // y = bias + z kernel, from the first `columns` of z alone.
  void apply(Size index, Matrix z, Size columns, Size rows, Matrix y) const {
    const Layer& layer = all[index];
    for (Size j = 0; j < layer.outputs; j += kPanelColumns) {
      Matrix panel = layer.matrix.at(weights.data, j), bias = {panel.data, 0};
      multiply({z.data, z.stride, 1, panel.from(1), bias, y.from(0, j), columns}, rows,
               layer.outputs - j);
    }
  }

  // d_z = d_y kernelᵀ, or with `adds`, d_z += d_y kernelᵀ.
  void pull_back(Size index, Matrix d_y, Size rows, Matrix d_z, bool adds) const {
    static Real zeros[kPanelColumns];
    const Layer& layer = all[index];
    for (Size j = 0; j < layer.inputs; j += kPanelColumns) {
      Matrix panel = layer.transposed.at(transposed_.data, j), result = d_z.from(0, j);
      Matrix start = adds ? result : Matrix{zeros, 0};
      multiply({d_y.data, d_y.stride, 1, panel, start, result, layer.outputs}, rows,
               layer.inputs - j);
    }
  }

  // Brings a layer's transpose up to date with its weights.
  void transpose_layer(Size index) {
    const Layer& layer = all[index];
    for (Size j = 0; j < layer.outputs; j += kLanes) {
      Matrix from = layer.matrix.at(weights.data, j).from(1 + layer.features);
      for (Size i = 0; i < layer.inputs; i += kLanes) {
        Matrix to = layer.transposed.at(transposed_.data, i).from(j);
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k) {
          square[k] = i + k < layer.inputs ? load(from[i + k]) : Vector{};
        }
        transpose(square);
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k) store(to[k], square[k]);
      }
    }
  }

 private:
  Buffer transposed_;

  void copy(Real* flat, Real* panels, bool packs) const {
    for (const Layer& layer : all) {
      for (Size j = 0; j < layer.outputs; j += kPanelColumns) {
        Matrix panel = layer.matrix.at(panels, j);
        Size bytes = std::min(kPanelColumns, layer.outputs - j) * sizeof(Real);
        for (Size i = 0; i < layer.matrix.rows; ++i) {
          Real* row = flat + flat_row(layer, i) + j;
          std::memcpy(packs ? panel[i] : row, packs ? row : panel[i], bytes);
        }
      }
    }
  }

  static Size flat_row(const Layer& layer, Size row) {
    if (row == 0) return layer.bias_at;
    if (row <= layer.features) return layer.features_at + (row - 1) * layer.outputs;
    return layer.inputs_at + (row - 1 - layer.features) * layer.outputs;
  }
};

}  // namespace cfc
