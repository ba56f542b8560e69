// What the tape keeps of one layer, and the memory that a tape is made of.
//
// The forward pass records a layer's inputs and its slopes, which are the derivatives by its
// outputs, for every step. The backward pass multiplies the slopes into the gradient by those
// outputs. The gradient by the layer's weights is then one product over all steps.
#pragma once

#include "batch.h"
#include "network.h"

namespace kernel {

struct Record {
  // A layer that reads the state can leave it out while it is zero.
  enum Reads { kState, kSteps, kSequences };

  const Layer* layer = nullptr;
  Matrix inputs, slopes;
  Reads reads = kSteps;

  void apply(const Step& step, Matrix y) const {
    layer->apply(step.of(inputs), columns(step.is_from_zero), step.rows, y);
  }

  // The padding of the weights stays zero only if that of the slopes is.
  void clear_spill(const Step& step) const {
    fill(step.of(slopes).from(0, layer->outputs), step.rows, kLanes, 0);
  }

  // Multiplies the slopes of `count` maps of so many `units`, from map `first` on, by `d`.
  void chain_maps(const Step& step, Matrix d, Size units, Size first = 0, Size count = 1) const {
    for (Size map = first; map < first + count; ++map) {
      chain(step.of(slopes).from(0, map * units), d, step.rows, units);
    }
  }

  // Writes the gradient by the layer's inputs to `d`, or `adds` it.
  void pull_back(const Step& step, Matrix d, bool adds) const {
    layer->pull_back(layer->to_inputs, step.of(slopes), step.rows, d, adds);
  }

  // Adds the share of `count` rows, from `first` on, to one panel of the layer's gradient.
  void add_gradient(Size first, Size count, bool is_from_zero, Size column, Real* gradient) const {
    static const Real kOne = 1;
    Matrix z = inputs.from(first), d = slopes.from(first, column);
    Matrix bias = layer->matrix.at(gradient, column), rows = bias.from(1);
    Size left = layer->outputs - column, unbiased = layer->unbiased - column;
    multiply({z.data, 1, z.stride, d, rows, rows, count}, columns(is_from_zero), left);
    if (unbiased >= std::min(left, kPanelColumns)) return;
    multiply({&kOne, 0, 0, d, bias, bias, count}, 1, left);
    std::fill_n(bias.data, std::max<Size>(unbiased, 0), 0);
  }

  Size columns(bool is_from_zero) const {
    return layer->features + (reads == kState && is_from_zero ? 0 : layer->inputs);
  }
};

// Memory for so many `sequences`, with so many `steps` together.
class Room {
 public:
  const Size sequences, steps;
  std::vector<Record> records;  // One for each layer.

  Room(const Network& network, Size sequences, Size steps)
      : sequences(sequences), steps(steps), network_(network) {}

  Matrix for_sequences(Size columns) { return make(sequences, columns); }
  Matrix for_steps(Size columns) { return make(steps, columns); }

  // Records are made in the order of the layers.
  const Layer& next_layer() const { return network_.layers[records.size()]; }

  APART Record record(Matrix inputs, Record::Reads reads) {
    const Layer& layer = next_layer();
    Matrix slopes = make(reads == Record::kSequences ? sequences : steps, layer.outputs);
    return records.emplace_back(Record{&layer, inputs, slopes, reads});
  }

 private:
  const Network& network_;
  std::vector<Buffer> buffers_;

  APART Matrix make(Size rows, Size columns) { return buffers_.emplace_back(rows, columns); }
};

}  // namespace kernel
