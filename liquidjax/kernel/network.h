// The layers' weights, in the order in which products read them.
#pragma once

#include "spec.h"
#include "team.h"

namespace kernel {

struct Layer : LayerSpec {
  Panels matrix;
  Panels to_features, to_inputs;  // The transposes of its rows for those.
  Real *weights = nullptr, *transposes = nullptr;

  Vector bias(Size column) const { return load(matrix.at(weights, column).data); }

  // y = bias + z kernel, from the first `columns` of z alone.
  APART void apply(Matrix z, Size columns, Size rows, Matrix y) const {
    for (Size j = 0; j < outputs; j += kPanelColumns) {
      Matrix panel = matrix.at(weights, j), bias = {panel.data, 0};
      multiply({z.data, z.stride, 1, panel.from(1), bias, y.from(0, j), columns}, rows,
               outputs - j);
    }
  }

  // d_z = d_y kernelᵀ, or with `adds`, d_z += d_y kernelᵀ, for one of the two transposes.
  APART void pull_back(const Panels& transposed, Matrix d_y, Size rows, Matrix d_z,
                       bool adds) const {
    static Real zeros[kPanelColumns];
    for (Size j = 0; j < transposed.columns; j += kPanelColumns) {
      Matrix panel = transposed.at(transposes, j), result = d_z.from(0, j);
      Matrix start = adds ? result : Matrix{zeros, 0};
      multiply({d_y.data, d_y.stride, 1, panel, start, result, outputs}, rows,
               transposed.columns - j);
    }
  }

  // Brings one of the transposes up to date with the rows from `first_row` on.
  void transpose_rows(Size first_row, const Panels& transposed) const {
    for (Size j = 0; j < outputs; j += kLanes) {
      Matrix from = matrix.at(weights, j).from(first_row);
      for (Size i = 0; i < transposed.columns; i += kLanes) {
        Matrix to = transposed.at(transposes, i).from(j);
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k) {
          square[k] = i + k < transposed.columns ? load(from[i + k]) : Vector{};
        }
        transpose(square);
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k) store(to[k], square[k]);
      }
    }
  }
};

// What an optimizer moves: a network's own weights, or an adapter's.
class Trainee {
 public:
  Size size = 0;  // In whole vectors. The weights, their gradient and its moments are alike.
  Buffer weights, gradient;

  // From JAX's flat vector, and back.
  virtual Buffer packed(const Real* flat) const = 0;
  virtual void unpack(const Matrix& packed, Real* flat) const = 0;

  // Moves each weight that reads the step's input towards zero, by `most` or until it is there.
  virtual void shrink_inputs(Real /* most */) {}
};

class Network final : public Trainee {
 public:
  const Spec& spec;
  std::vector<Layer> layers;

  // Its weights start at zero. Only one that `trains` has a gradient, and can go backward.
  Network(const Spec& spec, bool trains) : spec(spec) {
    Size transposes_size = 0;
    for (const LayerSpec& layer : spec.layers) {
      Panels matrix{size, 1 + layer.features + layer.inputs, layer.outputs};
      Panels to_features{transposes_size, whole_vectors(layer.outputs), layer.pulled};
      Panels to_inputs{to_features.end(), whole_vectors(layer.outputs), layer.inputs};
      layers.push_back({layer, matrix, to_features, to_inputs});
      size = matrix.end();
      transposes_size = to_inputs.end();
    }
    weights = Buffer(1, size);
    gradient = Buffer(trains, size);
    transposes_ = Buffer(trains, transposes_size);
    for (Layer& layer : layers) {
      layer.weights = weights.data;
      layer.transposes = transposes_.data;
    }
  }

  void assign(const Real* flat) { pack(flat, weights); }

  void transpose(Team& team) const {
    team.run(layers.size(), [&](Size i) {
      layers[i].transpose_rows(1, layers[i].to_features);
      layers[i].transpose_rows(1 + layers[i].features, layers[i].to_inputs);
    });
  }

  Buffer packed(const Real* flat) const override {
    Buffer panels(1, size);
    pack(flat, panels);
    return panels;
  }

  void unpack(const Matrix& panels, Real* flat) const override {
    for_runs(panels, [&](Real* run, Size at, Size count) { std::copy_n(run, count, flat + at); });
  }

  void shrink_inputs(Real most) override {
    for (const Layer& layer : layers) {
      for (Size j = 0; j < layer.outputs; j += kLanes) {
        Matrix rows = layer.matrix.at(weights.data, j).from(1);
        for (Size i = 0; i < layer.shrunk; ++i) {
          Vector own = load(rows[i]);
          store(rows[i], own - at_most(at_least(own, -most), most));
        }
      }
    }
  }

 private:
  Buffer transposes_;

  void pack(const Real* flat, const Matrix& panels) const {
    for_runs(panels, [&](Real* run, Size at, Size count) { std::copy_n(flat + at, count, run); });
  }

  // Calls `visit(run, at, count)` for each run of weights that are neighbours in `panels` and in
  // the flat vector, where it starts `at`.
  template <class Visit>
  void for_runs(const Matrix& panels, Visit visit) const {
    for (const Block& block : spec.blocks) {
      for (Size j = 0; j < block.columns;) {
        Size column = block.column + j;
        Size count = std::min(block.columns - j, kPanelColumns - column % kPanelColumns);
        Matrix panel = layers[block.layer].matrix.at(panels.data, column).from(block.row);
        for (Size i = 0; i < block.rows; ++i) {
          visit(panel[i], block.start + i * block.columns + j, count);
        }
        j += count;
      }
    }
  }
};

}  // namespace kernel
