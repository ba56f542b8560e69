// The dense CfC of `cfc/cell.py`.
//
// Its layers are mixed memory's, if it has that; the backbone's; the heads; and in mode "pure", the
// level and the leak. Without a backbone, the heads read [x, h].
#pragma once

#include <optional>

#include "lstm.h"

namespace kernel {

class Cfc final : public Cell {
 public:
  Cfc(const CellSpec& spec, Room& room) : Cell(spec, room, spec.hidden) {
    if (spec.has_memory) {
      Part c = add_state(units_);
      memory_.emplace(record(read_, Record::kState), c.value, c.d, 1, room);
      layers_.push_back(record(room.for_steps(features_ + units_)));
    } else {
      layers_.push_back(record(read_, Record::kState));
    }
    for (Size depth = 0; depth < spec.depth; ++depth) {
      layers_.push_back(record(room.for_steps(spec.width)));
      backbone_gains_.push_back(room.for_sequences(spec.width));
    }
    if (spec.mode == kPure) {
      level_ = record({});
      leak_ = record({});
    }
    if (spec.mode == kTau) by_h_ = room.for_steps(units_);
    maps_ = room.for_sequences(std::max(spec.width, heads().layer->outputs));
  }

  // It drops the backbone's units, and none of its outputs.
  void start(Size count, const Key* keys) override {
    Cell::start(count, nullptr);
    for (Size depth = 0; depth < spec.depth; ++depth) {
      for (Size r = 0; r < count; ++r) {
        Key key = keys ? fold_in(keys[r], depth) : Key{};
        draw_gains(keys ? &key : nullptr, spec.gain, spec.width, backbone_gains_[depth][r]);
      }
    }
  }

  void forward(const Step& step) override {
    join(step, h_, read_);
    if (memory_) {
      memory_->forward(step, h_);
      join(step, h_, layers_[0].inputs);
    }
    for (Size depth = 0; depth < spec.depth; ++depth) step_backbone(step, depth);
    heads().apply(step, maps_);
    switch (spec.mode) {
      case kTau: step_tau(step); break;
      case kGated: step_gated<true>(step); break;
      case kNoGate: step_gated<false>(step); break;
      case kPure: step_pure(step); break;
    }
    heads().clear_spill(step);
  }

  void backward(const Step& step) override {
    heads().chain_maps(step, d_h_, units_, 0, heads().layer->outputs / units_);
    if (spec.mode == kPure) {
      level_.chain_maps(step, d_h_, units_);
      leak_.chain_maps(step, d_h_, units_);
    }
    for (Size depth = spec.depth; depth > 0; --depth) {
      layers_[depth].pull_back(step, maps_, false);
      layers_[depth - 1].chain_maps(step, maps_, spec.width);
    }
    if (step.is_from_zero && !memory_) return;
    bool reads_h = spec.mode == kTau;
    if (reads_h) chain(d_h_, step.of(by_h_), step.rows, units_);
    layers_[0].pull_back(step, d_h_, reads_h);
    if (memory_) memory_->backward(step, d_h_);
  }

 private:
  std::optional<Memory> memory_;
  std::vector<Record> layers_;  // The backbone's, and then the heads.
  Record level_, leak_;
  std::vector<Matrix> backbone_gains_;
  Matrix maps_, by_h_;

  const Record& heads() const { return layers_.back(); }

  void step_backbone(const Step& step, Size depth) {
    layers_[depth].apply(step, maps_);
    switch (spec.activation) {
      case kLecunTanh: activate_layer<kLecunTanh>(step, depth); break;
      case kSilu: activate_layer<kSilu>(step, depth); break;
      case kRelu: activate_layer<kRelu>(step, depth); break;
      case kTanh: activate_layer<kTanh>(step, depth); break;
      case kGelu: activate_layer<kGelu>(step, depth); break;
    }
    layers_[depth].clear_spill(step);
  }

  template <Activation kActivation>
  void activate_layer(const Step& step, Size depth) {
    Matrix gains = backbone_gains_[depth], next = step.of(layers_[depth + 1].inputs);
    Matrix slopes = step.of(layers_[depth].slopes);
    for_units(step.rows, spec.width, [&](Size r, Size j) {
      auto [value, slope] = activate<kActivation>(load(maps_[r] + j));
      Vector gain = load(gains[r] + j);
      store(next[r] + j, gain * value);
      store(slopes[r] + j, gain * slope);
    });
  }

  void step_tau(const Step& step) {
    Real tau_min = spec.tau_min, tau_max = spec.tau_max;
    Matrix by_h = step.of(by_h_), slopes = step.of(heads().slopes);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Maps<2> maps = load_maps<2>(maps_[r] + j, units_);
      Relaxed next = relax(load(h_[r] + j), step.dt[r], tau_min, tau_max, maps);
      store(h_[r] + j, next.h);
      store(by_h[r] + j, next.by_h);
      store_maps(slopes[r] + j, units_, next.slopes);
    });
  }

  template <bool kHasGate>
  void step_gated(const Step& step) {
    Matrix slopes = step.of(heads().slopes);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Gated next = gated<kHasGate>(step.dt[r], load_maps<4>(maps_[r] + j, units_));
      store(h_[r] + j, next.h);
      store_maps(slopes[r] + j, units_, next.slopes);
    });
  }

  void step_pure(const Step& step) {
    Matrix slopes = step.of(heads().slopes);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Pure next = pure(step.dt[r], level_.layer->bias(j), leak_.layer->bias(j), load(maps_[r] + j));
      store(h_[r] + j, next.h);
      store(slopes[r] + j, next.by_u);
      store(step.of(level_.slopes)[r] + j, next.by_level);
      store(step.of(leak_.slopes)[r] + j, next.by_leak);
    });
    level_.clear_spill(step);
    leak_.clear_spill(step);
  }
};

}  // namespace kernel
