// One network: cells in series, each of which reads the one before, and then a readout.
#pragma once

#include <memory>

#include "cfc.h"
#include "gru.h"
#include "grud.h"
#include "lstm.h"
#include "readout.h"
#include "ssm.h"

namespace kernel {

inline Cell* new_cell(const CellSpec& spec, Room& room) {
  switch (spec.kind) {
    case CellSpec::kGru: return new Gru(spec, room);
    case CellSpec::kLstm: return new Lstm(spec, room);
    case CellSpec::kGruD: return new GruD(spec, room);
    case CellSpec::kStateSpace: return new StateSpace(spec, room);
    default: return new Cfc(spec, room);
  }
}

// The dropout key of sequence `number` is (salt, number − first).
struct Dropout {
  Size salt, first;
};

class Chain {
  using Cells = std::vector<std::unique_ptr<Cell>>;
  Cells cells_;  // Their layers come before the readout's, so they are made first.

 public:
  Readout readout;

  Chain(const ChainSpec& spec, const CellSpec* cells, bool by_step, Room& room)
      : cells_(made({cells, spec.cells}, room)),
        readout(spec.is_pooled, by_step, room),
        passed_(room.for_sequences(cells->hidden)),
        elapsed_(room.sequences),
        keys_(room.sequences) {}

  // `dropout` is null unless it trains.
  void start(const Batch& batch, const Dropout* dropout) {
    for (Size i = 0, count = cells_.size(); i < count; ++i) {
      for (Size r = 0; dropout && r < batch.count; ++r) {
        std::uint32_t own = batch.sequences[r].number - dropout->first;
        Key key = {std::uint32_t(dropout->salt), own};
        keys_[r] = count > 1 ? fold_in(key, i) : key;
      }
      cells_[i]->start(batch.count, dropout ? keys_.data() : nullptr);
    }
    readout.start(batch.count);
  }

  // Takes each sequence's state from its place in `states`, or if it `saves`, puts it there.
  void exchange(const Batch& batch, Matrix states, bool saves) {
    for (Size r = 0; r < batch.count; ++r) {
      Real* flat = states[batch.sequences[r].place];
      for (auto& cell : cells_) flat = cell->exchange(r, flat, saves);
    }
    cells_.back()->show(batch.count, readout.shown());
  }

  void forward(const Batch& batch, Step step) {
    const Cell& first = *cells_.front();
    for (Size r = 0; r < step.rows; ++r) elapsed_[r] = first.spec.elapsed(step.dt[r]);
    step.dt = elapsed_.data();
    batch.read(step, first.spec.features, first.x(step));
    for (Size i = 0, last = cells_.size() - 1; i <= last; ++i) {
      cells_[i]->forward(step);
      cells_[i]->show(step.rows, i < last ? cells_[i + 1]->x(step) : readout.shown());
    }
    readout.forward(step);
  }

  void backward(const Step& step) {
    readout.backward(step, passed_);
    for (Size i = cells_.size() - 1; i >= 0; --i) {
      cells_[i]->take(step.rows, passed_);
      cells_[i]->backward(step);
      if (i > 0) cells_[i]->pull_features(step, passed_);
    }
  }

 private:
  Matrix passed_;  // The gradient by a cell's output, on its way down.
  std::vector<Real> elapsed_;
  std::vector<Key> keys_;

  static Cells made(List<CellSpec> specs, Room& room) {
    Cells cells;
    cells.reserve(specs.count);
    for (const CellSpec& spec : specs) cells.emplace_back(new_cell(spec, room));
    return cells;
  }
};

}  // namespace kernel
