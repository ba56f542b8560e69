// One tile's way through a network and back.
//
// The forward pass records each layer's inputs and slopes, for every step. The backward pass
// multiplies the slopes into the gradient by that layer's outputs. A kernel's gradient is then one
// product over all steps. Units lie along the lanes, and a layer's maps side by side with no gaps.
#pragma once

#include "batch.h"
#include "network.h"
#include "random.h"

namespace cfc {

template <std::size_t kCount>
INLINED Maps<kCount> load_maps(const Real* from, Size units) {
  Maps<kCount> maps;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kCount; ++i) maps[i] = load(from + i * units);
  return maps;
}

// A map's last vector spills over the start of the next map. So go through the units backwards,
// and the start is written after the spill.
template <std::size_t kCount>
INLINED void store_maps(Real* to, Size units, const Maps<kCount>& maps) {
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kCount; ++i) store(to + i * units, maps[i]);
}

// The chain rule: multiplies the first `units` columns of `slopes` by those of `d`.
inline void chain(Matrix slopes, Matrix d, Size rows, Size units) {
  Size whole = units / kLanes * kLanes;
  for (Size r = 0; r < rows; ++r) {
    Real *to = slopes[r], *by = d[r];
    for (Size j = 0; j < whole; j += kLanes) store(to + j, load(to + j) * load(by + j));
    if (whole == units) continue;
    store(to + whole, load(to + whole) * first_lanes(units - whole, load(by + whole), 1));
  }
}

// The dropout key of sequence `index` is (salt, index − first).
struct Dropout {
  Size salt, first;
};

class Tape {
 public:
  // There is room for `tile` sequences, with so many steps together.
  Tape(const Network& network, const Arrays& arrays, Size tile, Size most_steps)
      : net_(network),
        has_step_targets_(arrays.has_step_targets),
        batch_(arrays, tile, most_steps) {
    Size steps = most_steps + tile, targets = has_step_targets_ ? most_steps : tile, widest = 0;
    states_ = Buffer(steps, net_.features + net_.hidden);
    for (Size i = 0; i < net_.layer_count; ++i) {
      const Layer& layer = net_.all[i];
      bool has_own_inputs = i > 0 && i <= net_.heads();
      inputs_.emplace_back(has_own_inputs ? steps : 0, layer.features + layer.inputs);
      slopes_.emplace_back(i == net_.readout() ? targets : steps, layer.outputs);
      widest = std::max(widest, layer.outputs);
    }
    maps_ = Buffer(tile, widest);
    gains_ = Buffer(net_.depth * tile, net_.width);
    by_h_ = Buffer(net_.mode == kTau ? steps : 0, net_.hidden);
    for (Buffer* buffer : {&h_by_c_, &c_by_c_}) {
      *buffer = Buffer(net_.has_memory ? steps : 0, net_.hidden);
    }
    for (Buffer* buffer : {&c_, &d_h_, &d_c_, &held_h_, &held_c_, &pool_, &d_pool_}) {
      *buffer = Buffer(tile, net_.hidden);
    }
    pools_ = Buffer(net_.is_pooled && has_step_targets_ ? targets : 0, net_.hidden);
    shares_.resize(net_.is_pooled ? steps : 0);
  }

  const Batch& batch() const { return batch_; }

  // Takes the `count` sequences at `index`. `dropout` is null in validation.
  void start(const std::int32_t* index, Size count, const Dropout* dropout) {
    batch_.choose(index, count);
    draw_gains(dropout);
    for (Matrix units : {Matrix(c_), Matrix(pool_), states_.from(0, net_.features)}) clear(units);
    pooled_steps_.assign(count, 0);
  }

  // Runs their next steps, `stretch` at most. Only a stretch that is all of them can go backward.
  void forward(Size stretch) {
    if (batch_.steps) copy(h(batch_.steps), rows(batch_.steps - 1), h(0));
    batch_.advance(stretch, {Real(net_.dt_zero), Real(net_.time_scale)}, states_);
    for (Size t = 0; t < batch_.steps; ++t) {
      if (net_.has_memory) step_memory(t);
      for (Size depth = 0; depth < net_.depth; ++depth) step_backbone(t, depth);
      step_state(t);
      step_pool(t);
    }
    net_.apply(net_.readout(), inputs(net_.readout()), net_.hidden, target_count(), outputs());
  }

  // A row for each target, until `score` replaces them by their gradient.
  Matrix outputs() const { return slopes_.back(); }

  Size target_count() const {
    if (has_step_targets_) return batch_.first_target(batch_.steps);
    return batch_.is_finished() ? batch_.count() : 0;
  }

  Totals score(const Loss& loss) { return batch_.targets.score(loss, target_count(), outputs()); }

  void backward() {
    for (Buffer* buffer : {&d_h_, &d_c_, &d_pool_}) clear(*buffer);
    Matrix d_read = net_.is_pooled ? d_pool_ : d_h_;
    if (!has_step_targets_) net_.pull_back(net_.readout(), outputs(), batch_.count(), d_read, true);
    for (Size t = batch_.steps - 1; t >= 0; --t) {
      if (has_step_targets_) {
        Matrix d_outputs = outputs().from(batch_.first_target(t));
        net_.pull_back(net_.readout(), d_outputs, rows(t), d_read, true);
      }
      if (net_.is_pooled) back_through_pool(t);
      exchange_hidden(t, true);
      back_through_state(t);
      if (net_.has_memory) back_through_memory(t);
      exchange_hidden(t, false);
      clear_ended(t);
    }
  }

  // Adds this tile's share to some columns of a layer's gradient.
  void add_gradient(Size index, Size first_column, Size last_column, Real* gradient) const {
    constexpr Size kChunk = 128;  // So many rows of a panel of slopes stay in the nearest cache.
    static const Real kOne = 1;
    const Layer& layer = net_.all[index];
    Size steps = index == net_.readout() ? target_count() : batch_.first_row(batch_.steps);
    for (Size row = 0; row < steps; row += kChunk) {
      Matrix z = inputs(index).from(row), d_y = slopes_[index].from(row);
      Size depth = std::min(kChunk, steps - row);
      Size columns = used_columns(index, row + depth <= rows(0));
      for (Size j = first_column; j < last_column; j += kPanelColumns) {
        Matrix bias = layer.matrix.at(gradient, j), kernel = bias.from(1), d = d_y.from(0, j);
        multiply({z.data, 1, z.stride, d, kernel, kernel, depth}, columns, layer.outputs - j);
        multiply({&kOne, 0, 0, d, bias, bias, depth}, 1, layer.outputs - j);
      }
    }
  }

 private:
  const Network& net_;
  bool has_step_targets_;
  Batch batch_;
  // For every step.
  Buffer states_;  // [x, h], where h is the state before the step.
  std::vector<Buffer> inputs_, slopes_;
  Buffer by_h_, h_by_c_, c_by_c_;
  Buffer pools_;              // The mean of the states so far, if a target reads it.
  std::vector<Real> shares_;  // The step's share of that mean.
  // For every backbone layer.
  Buffer gains_;
  // For the step at hand.
  Buffer maps_, c_, d_h_, d_c_, held_h_, held_c_;
  Buffer pool_, d_pool_;  // What a sequence's one target reads: its mean state, or its last.
  std::vector<Size> pooled_steps_;

  Size rows(Size t) const { return batch_.rows(t); }
  bool is_hidden(Size t, Size r) const { return batch_.hidden[batch_.first_row(t) + r]; }
  const Real* dt(Size t) const { return &batch_.dt[batch_.first_row(t)]; }
  Matrix at(Size t, const Matrix& steps) const { return steps.from(batch_.first_row(t)); }
  Matrix h(Size t) const { return at(t, states_).from(0, net_.features); }
  Matrix gains(Size depth) const { return gains_.from(depth * batch_.count()); }

  Matrix inputs(Size layer) const {
    bool reads_state = layer == 0 || layer > net_.heads();
    if (layer < net_.readout()) return reads_state ? states_ : inputs_[layer];
    if (!has_step_targets_) return pool_;
    return net_.is_pooled ? Matrix(pools_) : h(1);
  }

  // The first state is zero, so the layer that reads it can leave it out.
  Size used_columns(Size layer, bool is_first_step) const {
    return net_.all[layer].features + (layer == 0 && is_first_step ? 0 : net_.all[layer].inputs);
  }

  void clear(Matrix units) const {
    for (Size r = 0; r < batch_.count(); ++r) std::fill_n(units[r], net_.hidden, 0);
  }

  void copy(Matrix from, Size count, Matrix to) const {
    for (Size r = 0; r < count; ++r) std::copy_n(from[r], net_.hidden, to[r]);
  }

  void apply(Size layer, Size t) {
    Size columns = used_columns(layer, batch_.begin + t == 0);
    net_.apply(layer, at(t, inputs(layer)), columns, rows(t), maps_);
  }

  // Calls `visit(row, unit)` for every vector of the state, in the order that `store_maps` needs.
  template <class Visit>
  INLINED void for_units(Size t, Visit visit) const {
    Size count = rows(t), last = whole_vectors(net_.hidden) - kLanes;
    for (Size r = 0; r < count; ++r) {
      for (Size j = last; j >= 0; j -= kLanes) visit(r, j);
    }
  }

  // The padding of the weights stays zero only if that of the slopes is.
  void clear_spill(Size layer, Size t) {
    Matrix spill = at(t, slopes_[layer]).from(0, net_.all[layer].outputs);
    for (Size r = 0; r < rows(t); ++r) store(spill[r], Vector{});
  }

  // The factor on each backbone unit: its activation's gain, times its dropout mask.
  void draw_gains(const Dropout* dropout) {
    Real rate = dropout ? net_.dropout : 0;
    Vector gain = splat(Real(net_.gain) / (1 - rate));
    for (Size depth = 0; depth < net_.depth; ++depth) {
      for (Size r = 0; r < batch_.count(); ++r) {
        Key key = {};
        if (rate > 0) {
          std::uint32_t own = batch_.sequences[r] - dropout->first;
          key = fold_in({std::uint32_t(dropout->salt), own}, depth);
        }
        for (Size j = 0; j < net_.width; j += kLanes) {
          Vector kept = gain;
          if (rate > 0) kept = uniform(key, j) >= rate ? gain : Vector{};
          store(gains(depth)[r] + j, kept);
        }
      }
    }
  }

  void step_memory(Size t) {
    apply(0, t);
    Size units = net_.hidden, features = net_.features;
    Matrix next = at(t, inputs_[1]), slopes = at(t, slopes_[0]);
    for (Size r = 0; r < rows(t); ++r) std::copy_n(at(t, states_)[r], features, next[r]);
    for_units(t, [&](Size r, Size j) {
      Remembered m = remember(load(c_[r] + j), load_maps<4>(maps_[r] + j, units));
      if (!is_hidden(t, r)) store(c_[r] + j, m.c);
      store(next[r] + features + j, m.h);
      store(at(t, h_by_c_)[r] + j, m.h_by_c);
      store(at(t, c_by_c_)[r] + j, m.c_by_c);
      store_maps(slopes[r] + j, units, m.slopes);
    });
    clear_spill(0, t);
  }

  void step_backbone(Size t, Size depth) {
    apply(net_.first() + depth, t);
    switch (net_.activation) {
      case kLecunTanh: return activate_layer<kLecunTanh>(t, depth);
      case kSilu: return activate_layer<kSilu>(t, depth);
      case kRelu: return activate_layer<kRelu>(t, depth);
      case kTanh: return activate_layer<kTanh>(t, depth);
      case kGelu: return activate_layer<kGelu>(t, depth);
    }
  }

  template <Activation kActivation>
  void activate_layer(Size t, Size depth) {
    Size layer = net_.first() + depth, count = rows(t), width = net_.width;
    Matrix maps = maps_, factors = gains(depth);
    Matrix next = at(t, inputs_[layer + 1]), slopes = at(t, slopes_[layer]);
    for (Size r = 0; r < count; ++r) {
      for (Size j = 0; j < width; j += kLanes) {
        auto [value, slope] = activate<kActivation>(load(maps[r] + j));
        Vector gain = load(factors[r] + j);
        store(next[r] + j, gain * value);
        store(slopes[r] + j, gain * slope);
      }
    }
    clear_spill(layer, t);
  }

  void step_state(Size t) {
    apply(net_.heads(), t);
    switch (net_.mode) {
      case kTau: step_tau(t); break;
      case kGated: step_gated<true>(t); break;
      case kNoGate: step_gated<false>(t); break;
      case kPure: step_pure(t); break;
    }
    clear_spill(net_.heads(), t);
    for (Size r = 0; r < rows(t); ++r) {
      if (is_hidden(t, r)) std::copy_n(h(t)[r], net_.hidden, h(t + 1)[r]);
    }
  }

  void step_tau(Size t) {
    Size units = net_.hidden;
    Real tau_min = net_.tau_min, tau_max = net_.tau_max;
    const Real* gaps = dt(t);
    Matrix maps = maps_, before = at(t, inputs(net_.first())).from(0, net_.features);
    Matrix after = h(t + 1), by_h = at(t, by_h_), slopes = at(t, slopes_[net_.heads()]);
    for_units(t, [&](Size r, Size j) {
      Maps<2> heads = load_maps<2>(maps[r] + j, units);
      Relaxed next = relax(load(before[r] + j), gaps[r], tau_min, tau_max, heads);
      store(after[r] + j, next.h);
      store(by_h[r] + j, next.by_h);
      store_maps(slopes[r] + j, units, next.slopes);
    });
  }

  template <bool kHasGate>
  void step_gated(Size t) {
    Size units = net_.hidden;
    const Real* gaps = dt(t);
    Matrix maps = maps_, after = h(t + 1), slopes = at(t, slopes_[net_.heads()]);
    for_units(t, [&](Size r, Size j) {
      Gated next = gated<kHasGate>(gaps[r], load_maps<4>(maps[r] + j, units));
      store(after[r] + j, next.h);
      store_maps(slopes[r] + j, units, next.slopes);
    });
  }

  void step_pure(Size t) {
    auto bias = [&](Size layer, Size j) {
      return load(net_.all[layer].matrix.at(net_.weights.data, j).data);
    };
    for_units(t, [&](Size r, Size j) {
      Size step = batch_.first_row(t) + r;
      Vector level = bias(net_.level(), j), leak = bias(net_.leak(), j);
      Pure next = pure(batch_.dt[step], level, leak, load(maps_[r] + j));
      store(h(t + 1)[r] + j, next.h);
      store(slopes_[net_.heads()][step] + j, next.by_u);
      store(slopes_[net_.level()][step] + j, next.by_level);
      store(slopes_[net_.leak()][step] + j, next.by_leak);
    });
    clear_spill(net_.level(), t);
    clear_spill(net_.leak(), t);
  }

  // The mean moves towards each visible state by its share, which is one over their number so far.
  void step_pool(Size t) {
    if (!net_.is_pooled) {
      Size going_on = rows(t + 1), ending = has_step_targets_ ? 0 : rows(t) - going_on;
      copy(h(t + 1).from(going_on), ending, pool_.from(going_on));
      return;
    }
    Real* shares = &shares_[batch_.first_row(t)];
    for (Size r = 0; r < rows(t); ++r) {
      shares[r] = is_hidden(t, r) ? 0 : Real(1) / ++pooled_steps_[r];
    }
    Matrix states = h(t + 1);
    for_units(t, [&](Size r, Size j) {
      Vector mean = load(pool_[r] + j);
      store(pool_[r] + j, mean + shares[r] * (load(states[r] + j) - mean));
    });
    if (has_step_targets_) copy(pool_, rows(t), pools_.from(batch_.first_target(t)));
  }

  void back_through_pool(Size t) {
    const Real* shares = &shares_[batch_.first_row(t)];
    for_units(t, [&](Size r, Size j) {
      Vector d_mean = load(d_pool_[r] + j);
      store(d_h_[r] + j, load(d_h_[r] + j) + shares[r] * d_mean);
      store(d_pool_[r] + j, (1 - shares[r]) * d_mean);
    });
  }

  // The row after a sequence's last step lies among the steps, and must add to no gradient.
  void clear_ended(Size t) {
    for (Size row = batch_.first_row(t) + rows(t); row < batch_.first_row(t + 1); ++row) {
      for (Size layer = 0; layer < net_.readout(); ++layer) {
        std::fill_n(slopes_[layer][row], net_.all[layer].outputs, 0);
      }
    }
  }

  // A hidden step holds the state, so its sequence's gradient is set aside until the step is past.
  void exchange_hidden(Size t, bool sets_aside) {
    for (Size r = 0; r < rows(t); ++r) {
      if (!is_hidden(t, r)) continue;
      for (auto [d, held] : {std::pair{d_h_[r], held_h_[r]}, std::pair{d_c_[r], held_c_[r]}}) {
        if (sets_aside) std::fill_n(held, net_.hidden, 0);
        std::swap_ranges(d, d + net_.hidden, held);
      }
    }
  }

  // Turns d_h from the gradient by the next state into that by the first layer's h.
  void back_through_state(Size t) {
    Size units = net_.hidden;
    for (Size layer = net_.heads(); layer < net_.readout(); ++layer) {
      for (Size j = 0; j < net_.all[layer].outputs; j += units) {
        chain(at(t, slopes_[layer]).from(0, j), d_h_, rows(t), units);
      }
    }
    for (Size layer = net_.heads(); layer > net_.first(); --layer) {
      net_.pull_back(layer, at(t, slopes_[layer]), rows(t), maps_, false);
      chain(at(t, slopes_[layer - 1]), maps_, rows(t), net_.width);
    }
    if (t == 0 && !net_.has_memory) return;
    bool reads_h = net_.mode == kTau;
    if (reads_h) chain(d_h_, at(t, by_h_), rows(t), units);
    net_.pull_back(net_.first(), at(t, slopes_[net_.first()]), rows(t), d_h_, reads_h);
  }

  void back_through_memory(Size t) {
    Size units = net_.hidden;
    Matrix slopes = at(t, slopes_[0]), h_by_c = at(t, h_by_c_);
    for_units(t, [&](Size r, Size j) {
      store(d_c_[r] + j, load(d_c_[r] + j) + load(d_h_[r] + j) * load(h_by_c[r] + j));
    });
    for (Size map = 0; map < 4; ++map) {
      chain(slopes.from(0, map * units), map < 3 ? d_c_ : d_h_, rows(t), units);
    }
    chain(d_c_, at(t, c_by_c_), rows(t), units);
    if (t > 0) net_.pull_back(0, slopes, rows(t), d_h_, false);
  }
};

}  // namespace cfc
