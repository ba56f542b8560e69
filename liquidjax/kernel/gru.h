// The GRU of `cells/gated.py`. One layer maps x, and another h, to their parts of r, z and n.
//
//   r = σ(xr + hr)      z = σ(xz + hz)      n = tanh(xn + r hn)      h' = (1 − z) n + z h
#pragma once

#include "cell.h"

namespace kernel {

class Gru final : public Cell {
 public:
  Gru(const CellSpec& spec, Room& room)
      : Cell(spec, room, spec.hidden),
        of_x_(record(read_)),
        of_h_(record(read_.from(0, features_), Record::kState)),
        x_maps_(room.for_sequences(3 * units_)),
        h_maps_(room.for_sequences(3 * units_)),
        by_h_(room.for_steps(units_)) {}

  void forward(const Step& step) override {
    join(step, h_, read_);
    of_x_.apply(step, x_maps_);
    of_h_.apply(step, h_maps_);
    Matrix x_slopes = step.of(of_x_.slopes), h_slopes = step.of(of_h_.slopes);
    for_units(step.rows, units_, [&](Size r, Size j) {
      auto [xr, xz, xn] = load_maps<3>(x_maps_[r] + j, units_);
      auto [hr, hz, hn] = load_maps<3>(h_maps_[r] + j, units_);
      Vector reset = sigmoid(xr + hr), kept = sigmoid(xz + hz), fresh = tanh(xn + reset * hn);
      Vector left = (load(h_[r] + j) - fresh) * kept;
      Vector by_n = (1 - kept) * (1 - fresh * fresh), by_z = left * (1 - kept);
      Vector by_r = by_n * reset * hn * (1 - reset);
      store(h_[r] + j, fresh + left);
      store(step.of(by_h_)[r] + j, kept);
      store_maps<3>(x_slopes[r] + j, units_, {by_r, by_z, by_n});
      store_maps<3>(h_slopes[r] + j, units_, {by_r, by_z, by_n * reset});
    });
    of_x_.clear_spill(step);
    of_h_.clear_spill(step);
  }

  void backward(const Step& step) override {
    of_x_.chain_maps(step, d_h_, units_, 0, 3);
    of_h_.chain_maps(step, d_h_, units_, 0, 3);
    if (step.is_from_zero) return;
    chain(d_h_, step.of(by_h_), step.rows, units_);
    of_h_.pull_back(step, d_h_, true);
  }

 private:
  Record of_x_, of_h_;
  Matrix x_maps_, h_maps_, by_h_;
};

}  // namespace kernel
