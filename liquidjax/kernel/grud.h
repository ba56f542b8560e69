// GRU-D, with the equations of `cells/grud.py`.
//
// Its layers are the state's decay, of the clocks; r and z, of [x̂, ĥ]; the candidate, of [x̂, r ĥ];
// and if any channel has gaps, the rate and the bias of the inputs' decay.
#pragma once

#include "cell.h"

namespace kernel {

class GruD final : public Cell {
 public:
  GruD(const CellSpec& spec, Room& room)
      : Cell(spec, room, spec.hidden),
        gappy_(spec.gappy),
        ages_(add_state(gappy_).value),
        decay_(record(room.for_steps(room.next_layer().inputs))),
        gates_(record(read_, Record::kState)),
        candidate_(record(room.for_steps(features_ + units_), Record::kState)),
        rate_(gappy_ ? record({}) : Record{}),
        bias_(gappy_ ? record({}) : Record{}),
        gate_maps_(room.for_sequences(2 * units_)),
        scratch_(room.for_sequences(std::max(units_, gappy_))),
        left_(room.for_steps(units_)),
        reset_(room.for_steps(units_)),
        by_h_(room.for_steps(units_)) {}

  void forward(const Step& step) override {
    pass_time(step);
    if (gappy_) fade_inputs(step);
    fade_state(step);
    reset_state(step);
    update_state(step);
  }

  void backward(const Step& step) override {
    candidate_.chain_maps(step, d_h_, units_);
    gates_.chain_maps(step, d_h_, units_, 1);
    chain(d_h_, step.of(by_h_), step.rows, units_);

    candidate_.pull_back(step, scratch_, false);  // By r ĥ.
    gates_.chain_maps(step, scratch_, units_, 0);
    add_product(d_h_, scratch_, step.of(reset_), step.rows, units_);
    gates_.pull_back(step, d_h_, true);

    decay_.chain_maps(step, d_h_, units_);
    chain(d_h_, step.of(left_), step.rows, units_);
    if (!gappy_) return;
    pull_features(step, scratch_);
    rate_.chain_maps(step, scratch_, gappy_);
    bias_.chain_maps(step, scratch_, gappy_);
  }

 private:
  Size gappy_;
  Matrix ages_;
  Record decay_, gates_, candidate_, rate_, bias_;
  Matrix gate_maps_, scratch_, left_, reset_, by_h_;

  struct Faded {
    Vector value, left, slope;
  };

  static INLINED Faded fade(Vector value, Vector exposure) {
    Vector left = exp(-at_least(exposure, 0));
    return {value * left, left, exposure > 0 ? -value * left : Vector{}};
  }

  // The clocks are the ages, and then the step's own time if some channel is complete.
  void pass_time(const Step& step) {
    Matrix clocks = step.of(decay_.inputs);
    Real count = decay_.layer->inputs;
    for_units(step.rows, gappy_, [&](Size r, Size j) {
      Vector age = load(ages_[r] + j) + step.dt[r];
      store(ages_[r] + j, age);
      store(clocks[r] + j, age / count);
    });
    for (Size r = 0; r < step.rows; ++r) clocks[r][gappy_] = step.dt[r] / count;
  }

  void fade_inputs(const Step& step) {
    Matrix channels = x(step), flags = channels.from(0, features_ - gappy_);
    for_units(step.rows, gappy_, [&](Size r, Size j) {
      Vector last = load(channels[r] + j), age = load(ages_[r] + j);
      Faded faded = fade(last, rate_.layer->bias(j) * age + bias_.layer->bias(j));
      auto is_read = load(flags[r] + j) > 0;
      Vector slope = is_read ? Vector{} : faded.slope;
      store(channels[r] + j, first_lanes(gappy_ - j, is_read ? last : faded.value, last));
      store(ages_[r] + j, is_read ? Vector{} : age);
      store(step.of(rate_.slopes)[r] + j, slope * age);
      store(step.of(bias_.slopes)[r] + j, slope);
    });
    rate_.clear_spill(step);
    bias_.clear_spill(step);
  }

  void fade_state(const Step& step) {
    decay_.apply(step, scratch_);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Faded faded = fade(load(h_[r] + j), load(scratch_[r] + j));
      store(h_[r] + j, faded.value);
      store(step.of(left_)[r] + j, faded.left);
      store(step.of(decay_.slopes)[r] + j, faded.slope);
    });
    decay_.clear_spill(step);
  }

  void reset_state(const Step& step) {
    join(step, h_, read_);
    gates_.apply(step, gate_maps_);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Vector reset = sigmoid(load(gate_maps_[r] + j));
      store(step.of(reset_)[r] + j, reset);
      store(scratch_[r] + j, reset * load(h_[r] + j));
    });
    join(step, scratch_, candidate_.inputs);
  }

  void update_state(const Step& step) {
    candidate_.apply(step, scratch_);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Vector h = load(h_[r] + j), reset = load(step.of(reset_)[r] + j);
      Vector update = sigmoid(load(gate_maps_[r] + units_ + j));
      Vector fresh = tanh(load(scratch_[r] + j)), change = update * (fresh - h);
      store(h_[r] + j, h + change);
      store(step.of(by_h_)[r] + j, 1 - update);
      store(step.of(candidate_.slopes)[r] + j, update * (1 - fresh * fresh));
      // The first is the slope of r ĥ, and the second that of h'.
      Maps<2> slopes = {h * reset * (1 - reset), change * (1 - update)};
      store_maps(step.of(gates_.slopes)[r] + j, units_, slopes);
    });
    gates_.clear_spill(step);
    candidate_.clear_spill(step);
  }
};

}  // namespace kernel
