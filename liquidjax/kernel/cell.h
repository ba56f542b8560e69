// What every cell has. Each kind adds a forward and a backward function for one step.
#pragma once

#include "random.h"
#include "record.h"

namespace kernel {

class Cell {
 public:
  const CellSpec& spec;

  virtual ~Cell() = default;

  // Begins `count` sequences from a zero state. Each has a key for dropout, unless there are none.
  virtual void start(Size count, const Key* keys) {
    for (const Part& part : state_) {
      fill(part.value, count, part.units, 0);
      fill(part.d, count, part.units, 0);
    }
    for (Size r = 0; r < count; ++r) draw_gains(keys ? keys + r : nullptr, 1, units_, gains_[r]);
  }

  // Turns the state before a step into that after it. The step's input is in `x(step)`.
  virtual void forward(const Step& step) = 0;

  // Turns the gradient by the state after a step into that by the state before it.
  virtual void backward(const Step& step) = 0;

  Matrix x(const Step& step) const { return step.of(read_); }

  // Writes its output, which is the state's first part after any dropout.
  void show(Size rows, Matrix to) const {
    for_units(rows, units_, [&](Size r, Size j) {
      store(to[r] + j, load(h_[r] + j) * load(gains_[r] + j));
    });
  }

  // Takes the gradient by that output.
  void take(Size rows, Matrix d) { add_product(d_h_, d, gains_, rows, units_); }

  // After `backward`, writes the gradient by those of the step's features that need one.
  void pull_features(const Step& step, Matrix d_x) const {
    for (const Record& reader : readers_) {
      const Layer& layer = *reader.layer;
      bool adds = &reader != &readers_.front();
      layer.pull_back(layer.to_features, step.of(reader.slopes), step.rows, d_x, adds);
    }
  }

  // Copies a sequence's state from `flat`, or if it `saves`, to there. Returns where it ends.
  Real* exchange(Size r, Real* flat, bool saves) {
    for (const Part& part : state_) {
      std::copy_n(saves ? part.value[r] : flat, part.units, saves ? flat : part.value[r]);
      flat += part.units;
    }
    return flat;
  }

 protected:
  // A vector of the state, and the gradient by it, with a row for each sequence.
  struct Part {
    Matrix value, d;
    Size units;
  };

  Room& room_;
  const Size features_, units_;
  const Matrix read_;  // For every step: x, and then `recorded` numbers of the cell's own.
  Matrix h_, d_h_;

  Cell(const CellSpec& spec, Room& room, Size recorded)
      : spec(spec),
        room_(room),
        features_(spec.features),
        units_(spec.hidden),
        read_(room.for_steps(features_ + recorded)),
        gains_(room.for_sequences(units_)) {
    Part first = add_state(units_);
    h_ = first.value;
    d_h_ = first.d;
  }

  APART Part add_state(Size units) {
    return state_.emplace_back(Part{room_.for_sequences(units), room_.for_sequences(units), units});
  }

  // For the cell's next layer.
  APART Record record(Matrix inputs, Record::Reads reads = Record::kSteps) {
    Record made = room_.record(inputs, reads);
    if (made.layer->features) readers_.push_back(made);
    return made;
  }

  // Writes the step's `[x, h]` to `joined`, which may be `read_` itself.
  void join(const Step& step, Matrix h, Matrix joined) const {
    if (joined.data != read_.data) copy(x(step), step.rows, features_, step.of(joined));
    copy(h, step.rows, units_, step.of(joined).from(0, features_));
  }

  // The factor on each of some units: `gain`, times its dropout mask if there is a key.
  APART void draw_gains(const Key* key, Real gain, Size units, Real* to) const {
    Real rate = key ? spec.dropout : 0;
    Vector kept = splat(gain / (1 - rate));
    for (Size j = 0; j < units; j += kLanes) {
      store(to + j, rate > 0 ? (uniform(*key, j) >= rate ? kept : Vector{}) : kept);
    }
  }

 private:
  const Matrix gains_;
  std::vector<Part> state_;
  std::vector<Record> readers_;  // Of x.
};

}  // namespace kernel
