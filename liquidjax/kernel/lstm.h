// The LSTM of `cells/gated.py`. Its one layer maps [x, h] to the candidate and the three gates.
//
//   c' = c σ(forget) + tanh(candidate) σ(write)        h' = tanh(c') σ(read)
#pragma once

#include "cell.h"

namespace kernel {

// Its step, which is also that of a CfC's mixed memory. That adds a `forget_bias` of one.
class Memory {
 public:
  Memory(Record gates, Matrix c, Matrix d_c, Real forget_bias, Room& room)
      : gates_(gates),
        units_(gates.layer->inputs),
        forget_bias_(forget_bias),
        c_(c),
        d_c_(d_c),
        maps_(room.for_sequences(4 * units_)),
        h_by_c_(room.for_steps(units_)),
        c_by_c_(room.for_steps(units_)) {}

  void forward(const Step& step, Matrix h) const {
    gates_.apply(step, maps_);
    Matrix slopes = step.of(gates_.slopes), h_by_c = step.of(h_by_c_), c_by_c = step.of(c_by_c_);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Maps<4> maps = load_maps<4>(maps_[r] + j, units_);
      Vector candidate = tanh(maps[0]), write = sigmoid(maps[1]);
      Vector forget = sigmoid(maps[2] + forget_bias_), read = sigmoid(maps[3]);
      Vector c = load(c_[r] + j), next = c * forget + candidate * write, shown = tanh(next);
      store(c_[r] + j, next);
      store(h[r] + j, shown * read);
      store(h_by_c[r] + j, read * (1 - shown * shown));
      store(c_by_c[r] + j, forget);
      // The first three are the slopes of c', and the last is that of h'.
      Maps<4> own = {write * (1 - candidate * candidate), candidate * write * (1 - write),
                     c * forget * (1 - forget), shown * read * (1 - read)};
      store_maps(slopes[r] + j, units_, own);
    });
    gates_.clear_spill(step);
  }

  void backward(const Step& step, Matrix d_h) const {
    add_product(d_c_, d_h, step.of(h_by_c_), step.rows, units_);
    gates_.chain_maps(step, d_c_, units_, 0, 3);
    gates_.chain_maps(step, d_h, units_, 3);
    if (step.is_from_zero) return;
    chain(d_c_, step.of(c_by_c_), step.rows, units_);
    gates_.pull_back(step, d_h, false);
  }

 private:
  Record gates_;
  Size units_;
  Real forget_bias_;
  Matrix c_, d_c_, maps_, h_by_c_, c_by_c_;
};

class Lstm final : public Cell {
 public:
  Lstm(const CellSpec& spec, Room& room)
      : Cell(spec, room, spec.hidden),
        c_(add_state(units_)),
        memory_(record(read_, Record::kState), c_.value, c_.d, 0, room) {}

  void forward(const Step& step) override {
    join(step, h_, read_);
    memory_.forward(step, h_);
  }

  void backward(const Step& step) override { memory_.backward(step, d_h_); }

 private:
  Part c_;
  Memory memory_;
};

}  // namespace kernel
