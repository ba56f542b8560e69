// The state-space cell, with the equations of `cells/ssm.py`.
//
//   z' = z + G (z + u / A)        G = exp(A Δ) − 1        u = B x
//
// Its layers are u, of x; the map before the gelu, of [x, Re z', −Im z']; the gate; and the modes'
// log decay, frequency and log step. A gradient by a complex number has those by its two parts as
// its own. So through a function with the derivative f′, it is multiplied by the conjugate of f′.
#pragma once

#include "cell.h"

namespace kernel {

struct Complex {
  Vector real, imag;
};

INLINED Complex operator+(Complex a, Complex b) { return {a.real + b.real, a.imag + b.imag}; }
INLINED Complex operator-(Complex a, Complex b) { return {a.real - b.real, a.imag - b.imag}; }
INLINED Complex operator*(Vector a, Complex b) { return {a * b.real, a * b.imag}; }
INLINED Complex operator*(Complex a, Complex b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
INLINED Complex conjugate(Complex a) { return {a.real, -a.imag}; }

struct ComplexMatrix {
  Matrix real, imag;

  INLINED Complex get(Size r, Size j) const { return {load(real[r] + j), load(imag[r] + j)}; }
  INLINED void set(Size r, Size j, Complex value) const {
    store(real[r] + j, value.real);
    store(imag[r] + j, value.imag);
  }
};

class StateSpace final : public Cell {
 public:
  StateSpace(const CellSpec& spec, Room& room)
      : Cell(spec, room, 2 * spec.hidden),
        drive_(record(read_)),
        mix_(record(read_)),
        gate_(record(room.for_steps(units_))),
        log_decay_(record({})),
        frequency_(record({})),
        log_step_(record({})),
        first_modes_(3, units_),
        modes_(whole_vectors(units_) / kLanes),
        maps_(room.for_sequences(2 * units_)),
        by_y_(room.for_steps(units_)) {
    Part real = add_state(units_), imag = add_state(units_);
    z_ = {real.value, imag.value};
    d_z_ = {real.d, imag.d};
    for (ComplexMatrix* kept : {&growth_, &by_a_, &by_log_step_}) {
      *kept = {room.for_steps(units_), room.for_steps(units_)};
    }
    for (Size i = 0; i < 3; ++i) {
      std::copy_n(spec.first_modes + i * units_, units_, first_modes_[i]);
    }
  }

  void start(Size count, const Key* keys) override {
    constexpr Real kForgotten = 40;  // After so many time constants, nothing is left of a mode.
    Cell::start(count, keys);
    for (Size j = 0; j < units_; j += kLanes) {
      Vector decay = load(first_modes_[0] + j) * exp(log_decay_.layer->bias(j));
      Vector frequency = load(first_modes_[1] + j) + frequency_.layer->bias(j);
      Vector step = load(first_modes_[2] + j) * exp(log_step_.layer->bias(j));
      Complex a = {-decay, frequency};
      Complex inverse = 1 / (decay * decay + frequency * frequency) * conjugate(a);
      modes_[j / kLanes] = {a, inverse, step, kForgotten / (decay * step)};
    }
  }

  void forward(const Step& step) override {
    hold(step);
    activate_mix(step);
    gate_.apply(step, maps_);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Vector y = load(step.of(gate_.inputs)[r] + j), open = sigmoid(load(maps_[r] + j));
      store(h_[r] + j, y * open);
      store(step.of(by_y_)[r] + j, open);
      store(step.of(gate_.slopes)[r] + j, y * open * (1 - open));
    });
    gate_.clear_spill(step);
  }

  void backward(const Step& step) override {
    gate_.chain_maps(step, d_h_, units_);
    chain(d_h_, step.of(by_y_), step.rows, units_);
    gate_.pull_back(step, d_h_, true);
    mix_.chain_maps(step, d_h_, units_);
    mix_.pull_back(step, maps_, false);
    fill(d_h_, step.rows, units_, 0);  // No step reads the output of the one before.
    back_through_hold(step);
  }

 private:
  // A vector of modes.
  struct Modes {
    Complex a, inverse;
    Vector step, longest;
  };

  Record drive_, mix_, gate_, log_decay_, frequency_, log_step_;
  Buffer first_modes_;
  std::vector<Modes> modes_;
  Matrix maps_, by_y_;
  ComplexMatrix z_, d_z_, growth_, by_a_, by_log_step_;

  // exp(x) − 1, in a form where nothing cancels if x is tiny.
  static INLINED Complex complex_expm1(Complex x) {
    Vector shrinkage = expm1(x.real);
    auto [sine, cosine] = half_turn(x.imag / 2);
    Vector chord = 2 * (1 + shrinkage) * sine;
    return {shrinkage - chord * sine, chord * cosine};
  }

  void hold(const Step& step) {
    drive_.apply(step, maps_);
    ComplexMatrix drive = {maps_, maps_.from(0, units_)};
    Matrix mixed = x(step).from(0, features_);
    for_units(step.rows, units_, [&](Size r, Size j) {
      const Modes& modes = modes_[j / kLanes];
      Vector span = modes.step * (modes.longest < step.dt[r] ? modes.longest : splat(step.dt[r]));
      Complex growth = complex_expm1(span * modes.a), offset = drive.get(r, j) * modes.inverse;
      Complex z = z_.get(r, j), change = growth * (z + offset), next = z + change;
      Complex by_exponent = span * (next + offset);
      z_.set(r, j, next);
      store_maps<2>(mixed[r] + j, units_, {next.real, -next.imag});
      growth_.set(step.first + r, j, growth);
      by_a_.set(step.first + r, j, by_exponent - growth * offset * modes.inverse);
      by_log_step_.set(step.first + r, j, by_exponent * modes.a);
    });
  }

  // The gelu is `jax.nn.gelu`'s usual one, by tanh, which is x σ(linear x + cubic x³).
  void activate_mix(const Step& step) {
    constexpr Real kLinear = 1.59576912160573071, kCubic = 1.59576912160573071 * 0.044715;
    mix_.apply(step, maps_);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Vector x = load(maps_[r] + j), s = sigmoid(x * (kLinear + kCubic * x * x));
      Vector slope = s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x);
      store(step.of(gate_.inputs)[r] + j, x * s);
      store(step.of(mix_.slopes)[r] + j, slope);
    });
    mix_.clear_spill(step);
  }

  // `maps_` has the gradient by the conjugate of z', as the step's output read it.
  void back_through_hold(const Step& step) {
    ComplexMatrix d_read = {maps_, maps_.from(0, units_)};
    for_units(step.rows, units_, [&](Size r, Size j) {
      const Modes& modes = modes_[j / kLanes];
      Size row = step.first + r;
      Complex d = d_z_.get(r, j) + conjugate(d_read.get(r, j));
      Complex d_offset = conjugate(growth_.get(row, j)) * d;
      Complex d_drive = conjugate(modes.inverse) * d_offset;
      Complex d_a = conjugate(by_a_.get(row, j)) * d;
      d_z_.set(r, j, d + d_offset);
      store_maps<2>(drive_.slopes[row] + j, units_, {d_drive.real, d_drive.imag});
      store(log_decay_.slopes[row] + j, modes.a.real * d_a.real);
      store(frequency_.slopes[row] + j, d_a.imag);
      store(log_step_.slopes[row] + j, (conjugate(by_log_step_.get(row, j)) * d).real);
    });
    for (Record* own : {&drive_, &log_decay_, &frequency_, &log_step_}) own->clear_spill(step);
  }
};

}  // namespace kernel
