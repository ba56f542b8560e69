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
  Tape(const Network& network, const Arrays& arrays, Size tile)
      : net_(network), length_(arrays.length), labels_(arrays.labels), batch_(arrays, tile) {
    Size steps = length_ * tile, widest = 0;
    states_ = Buffer(steps + tile, net_.features + net_.hidden);
    for (Size i = 0; i < net_.layer_count; ++i) {
      const Layer& layer = net_.all[i];
      bool has_own_inputs = i > 0 && i <= net_.heads();
      inputs_.emplace_back(has_own_inputs ? steps : 0, layer.features + layer.inputs);
      slopes_.emplace_back(i == net_.readout() ? labels_ * tile : steps, layer.outputs);
      widest = std::max(widest, layer.outputs);
    }
    maps_ = Buffer(tile, widest);
    gains_ = Buffer(net_.depth * tile, net_.width);
    by_h_ = Buffer(net_.mode == kTau ? steps : 0, net_.hidden);
    for (Buffer* buffer : {&h_by_c_, &c_by_c_}) {
      *buffer = Buffer(net_.has_memory ? steps : 0, net_.hidden);
    }
    for (Buffer* buffer : {&c_, &d_h_, &d_c_, &held_h_, &held_c_}) {
      *buffer = Buffer(tile, net_.hidden);
    }
  }

  // Runs the `count` sequences at `index`. `dropout` is null in validation.
  void forward(const std::int32_t* index, Size count, const Dropout* dropout) {
    batch_.gather(index, rows_ = count, states_);
    draw_gains(index, dropout);
    clear(h(0));
    clear(c_);
    for (Size t = 0; t < length_; ++t) {
      if (net_.has_memory) step_memory(t);
      for (Size depth = 0; depth < net_.depth; ++depth) step_backbone(t, depth);
      step_state(t);
    }
    net_.apply(net_.readout(), inputs(net_.readout()), net_.hidden, labels_ * rows_, outputs());
  }

  // A row for each target, until `score` replaces them by their gradient.
  Matrix outputs() const { return slopes_.back(); }

  Totals score(const Loss& loss) { return batch_.score(loss, outputs()); }

  void backward() {
    clear(d_h_);
    clear(d_c_);
    for (Size t = length_ - 1; t >= 0; --t) {
      if (Size label = t - (length_ - labels_); label >= 0) {
        net_.pull_back(net_.readout(), outputs().from(label * rows_), rows_, d_h_, true);
      }
      exchange_hidden(t, true);
      back_through_state(t);
      if (net_.has_memory) back_through_memory(t);
      exchange_hidden(t, false);
    }
  }

  // Adds this tile's share to some columns of a layer's gradient.
  void add_gradient(Size index, Size first_column, Size last_column, Real* gradient) const {
    constexpr Size kChunk = 128;  // So many rows of a panel of slopes stay in the nearest cache.
    static const Real kOne = 1;
    const Layer& layer = net_.all[index];
    Size steps = (index == net_.readout() ? labels_ : length_) * rows_;
    for (Size row = 0; row < steps; row += kChunk) {
      Matrix z = inputs(index).from(row), d_y = slopes_[index].from(row);
      Size depth = std::min(kChunk, steps - row);
      Size columns = used_columns(index, (row + depth - 1) / rows_);
      for (Size j = first_column; j < last_column; j += kPanelColumns) {
        Matrix bias = layer.matrix.at(gradient, j), kernel = bias.from(1), d = d_y.from(0, j);
        multiply({z.data, 1, z.stride, d, kernel, kernel, depth}, columns, layer.outputs - j);
        multiply({&kOne, 0, 0, d, bias, bias, depth}, 1, layer.outputs - j);
      }
    }
  }

 private:
  const Network& net_;
  Size length_, labels_, rows_ = 0;
  Batch batch_;
  // For every step.
  Buffer states_;  // [x, h], where h is the state before the step.
  std::vector<Buffer> inputs_, slopes_;
  Buffer by_h_, h_by_c_, c_by_c_;
  // For every backbone layer.
  Buffer gains_;
  // For the step at hand.
  Buffer maps_, c_, d_h_, d_c_, held_h_, held_c_;

  Matrix at(Size t, const Matrix& steps) const { return steps.from(t * rows_); }
  Matrix h(Size t) const { return states_.from(t * rows_, net_.features); }

  Matrix inputs(Size layer) const {
    if (layer == net_.readout()) return h(length_ - labels_ + 1);
    return layer == 0 || layer > net_.heads() ? states_ : inputs_[layer];
  }

  // The first state is zero, so the layer that reads it can leave it out.
  Size used_columns(Size layer, Size t) const {
    return net_.all[layer].features + (layer == 0 && t == 0 ? 0 : net_.all[layer].inputs);
  }

  void clear(Matrix units) const {
    for (Size r = 0; r < rows_; ++r) std::fill_n(units[r], net_.hidden, 0);
  }

  void apply(Size layer, Size t) {
    net_.apply(layer, at(t, inputs(layer)), used_columns(layer, t), rows_, maps_);
  }

  // Calls `visit(row, unit)` for every vector of the state, in the order that `store_maps` needs.
  template <class Visit>
  INLINED void for_units(Visit visit) const {
    Size rows = rows_, last = whole_vectors(net_.hidden) - kLanes;
    for (Size r = 0; r < rows; ++r) {
      for (Size j = last; j >= 0; j -= kLanes) visit(r, j);
    }
  }

  // The padding of the weights stays zero only if that of the slopes is.
  void clear_spill(Size layer, Size t) {
    Matrix spill = slopes_[layer].from(t * rows_, net_.all[layer].outputs);
    for (Size r = 0; r < rows_; ++r) store(spill[r], Vector{});
  }

  // The factor on each backbone unit: its activation's gain, times its dropout mask.
  void draw_gains(const std::int32_t* index, const Dropout* dropout) {
    Real rate = dropout ? net_.dropout : 0;
    Vector gain = splat(Real(net_.gain) / (1 - rate));
    for (Size depth = 0; depth < net_.depth; ++depth) {
      for (Size r = 0; r < rows_; ++r) {
        Key key = {};
        if (rate > 0) {
          key = fold_in({std::uint32_t(dropout->salt), std::uint32_t(index[r] - dropout->first)},
                        depth);
        }
        for (Size j = 0; j < net_.width; j += kLanes) {
          Vector kept = gain;
          if (rate > 0) kept = uniform(key, j) >= rate ? gain : Vector{};
          store(at(depth, gains_)[r] + j, kept);
        }
      }
    }
  }

  void step_memory(Size t) {
    apply(0, t);
    Size units = net_.hidden, features = net_.features;
    Matrix next = at(t, inputs_[1]), slopes = at(t, slopes_[0]);
    for (Size r = 0; r < rows_; ++r) std::copy_n(at(t, states_)[r], features, next[r]);
    for_units([&](Size r, Size j) {
      Remembered m = remember(load(c_[r] + j), load_maps<4>(maps_[r] + j, units));
      if (!batch_.hidden[t * rows_ + r]) store(c_[r] + j, m.c);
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
    Size layer = net_.first() + depth, rows = rows_, width = net_.width;
    Matrix maps = maps_, gains = at(depth, gains_);
    Matrix next = at(t, inputs_[layer + 1]), slopes = at(t, slopes_[layer]);
    for (Size r = 0; r < rows; ++r) {
      for (Size j = 0; j < width; j += kLanes) {
        auto [value, slope] = activate<kActivation>(load(maps[r] + j));
        Vector gain = load(gains[r] + j);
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
    for (Size r = 0; r < rows_; ++r) {
      if (batch_.hidden[t * rows_ + r]) std::copy_n(h(t)[r], net_.hidden, h(t + 1)[r]);
    }
  }

  void step_tau(Size t) {
    Size units = net_.hidden;
    Real tau_min = net_.tau_min, tau_max = net_.tau_max, *dt = &batch_.dt[t * rows_];
    Matrix maps = maps_, before = inputs(net_.first()).from(t * rows_, net_.features);
    Matrix after = h(t + 1), by_h = at(t, by_h_), slopes = at(t, slopes_[net_.heads()]);
    for_units([&](Size r, Size j) {
      Maps<2> heads = load_maps<2>(maps[r] + j, units);
      Relaxed next = relax(load(before[r] + j), dt[r], tau_min, tau_max, heads);
      store(after[r] + j, next.h);
      store(by_h[r] + j, next.by_h);
      store_maps(slopes[r] + j, units, next.slopes);
    });
  }

  template <bool kHasGate>
  void step_gated(Size t) {
    Size units = net_.hidden;
    const Real* dt = &batch_.dt[t * rows_];
    Matrix maps = maps_, after = h(t + 1), slopes = at(t, slopes_[net_.heads()]);
    for_units([&](Size r, Size j) {
      Gated next = gated<kHasGate>(dt[r], load_maps<4>(maps[r] + j, units));
      store(after[r] + j, next.h);
      store_maps(slopes[r] + j, units, next.slopes);
    });
  }

  void step_pure(Size t) {
    auto bias = [&](Size layer, Size j) {
      return load(net_.all[layer].matrix.at(net_.weights.data, j).data);
    };
    for_units([&](Size r, Size j) {
      Size step = t * rows_ + r;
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

  // A hidden step holds the state, so its sequence's gradient is set aside until the step is past.
  void exchange_hidden(Size t, bool sets_aside) {
    for (Size r = 0; r < rows_; ++r) {
      if (!batch_.hidden[t * rows_ + r]) continue;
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
        chain(slopes_[layer].from(t * rows_, j), d_h_, rows_, units);
      }
    }
    for (Size layer = net_.heads(); layer > net_.first(); --layer) {
      net_.pull_back(layer, at(t, slopes_[layer]), rows_, maps_, false);
      chain(at(t, slopes_[layer - 1]), maps_, rows_, net_.width);
    }
    if (t == 0 && !net_.has_memory) return;
    bool reads_h = net_.mode == kTau;
    if (reads_h) chain(d_h_, at(t, by_h_), rows_, units);
    net_.pull_back(net_.first(), at(t, slopes_[net_.first()]), rows_, d_h_, reads_h);
  }

  void back_through_memory(Size t) {
    Size units = net_.hidden;
    Matrix slopes = at(t, slopes_[0]), h_by_c = at(t, h_by_c_);
    for_units([&](Size r, Size j) {
      store(d_c_[r] + j, load(d_c_[r] + j) + load(d_h_[r] + j) * load(h_by_c[r] + j));
    });
    for (Size map = 0; map < 4; ++map) {
      chain(slopes.from(0, map * units), map < 3 ? d_c_ : d_h_, rows_, units);
    }
    chain(d_c_, at(t, c_by_c_), rows_, units);
    if (t > 0) net_.pull_back(0, slopes, rows_, d_h_, false);
  }
};

}  // namespace cfc
