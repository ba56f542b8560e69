// One tile's way through a network and back. Several networks give the mean of their outputs.
#pragma once

#include "chain.h"

namespace kernel {

// The `count` sequences at `index`, a `tile` at a time, and `stretch` steps of them at a time.
// Python changes `*threads` as cores come free, and sets it to zero to stop the work.
struct Work {
  Arrays arrays;
  Loss loss;
  const std::int32_t* index;
  Size count, tile, stretch;
  const Size* threads;

  Size threads_now() const { return __atomic_load_n(threads, __ATOMIC_RELAXED); }

  // It is asked at every step, so what was computed by then is of no use.
  bool is_stopped() const { return threads_now() == 0; }
};

class Tape {
 public:
  // There is room for so many `sequences`, with so many `steps` together.
  Tape(const Network& network, const Work& work, Size sequences, Size steps)
      : work_(work), room_(network, sequences, steps), batch_(work.arrays, sequences, steps) {
    const CellSpec* cells = network.spec.cells.begin();
    chains_.reserve(network.spec.chains.count);
    for (const ChainSpec& chain : network.spec.chains) {
      chains_.emplace_back(chain, cells, work.arrays.has_step_targets, room_);
      cells += chain.cells;
    }
  }

  const Batch& batch() const { return batch_; }

  // A row for each target, until `score` replaces them by their gradient.
  Matrix outputs() const { return chains_[0].readout.outputs(); }

  // `dropout` is null unless it trains.
  void start(const Sequence* sequences, Size count, const Dropout* dropout) {
    batch_.choose(sequences, count);
    for (Chain& chain : chains_) chain.start(batch_, dropout);
  }

  // For a lone network: each sequence goes on from its row of `states`, or leaves its state there.
  void exchange(Matrix states, bool saves) {
    batch_.is_from_zero = false;
    chains_[0].exchange(batch_, states, saves);
  }

  // Gives each sequence a row of outputs, as it now stands.
  void read_out() {
    for (Chain& chain : chains_) chain.readout.read_out(batch_.count);
    average(batch_.count);
  }

  // Runs their next stretch. Only a stretch that is all of their steps can go backward.
  void forward() {
    batch_.advance(work_.stretch);
    for (Chain& chain : chains_) {
      for (Size t = 0; t < batch_.steps && !work_.is_stopped(); ++t) {
        chain.forward(batch_, batch_.step(t));
      }
    }
    if (work_.arrays.has_step_targets) return average(batch_.rows());
    if (batch_.is_finished()) read_out();
  }

  Totals score() {
    Size count = work_.is_stopped() ? 0 : target_count();
    return count ? batch_.targets.score(work_.loss, count, outputs()) : Totals{};
  }

  void backward() {
    share_out(target_count());
    for (Chain& chain : chains_) {
      chain.readout.start_backward(batch_.count);
      for (Size t = batch_.steps - 1; t >= 0 && !work_.is_stopped(); --t) {
        chain.backward(batch_.step(t));
      }
    }
  }

  // Adds this tile's share to some columns of a layer's gradient.
  void add_gradient(Size layer, Size first_column, Size last_column, Real* gradient) const {
    constexpr Size kChunk = 128;  // So many rows of a panel of slopes stay in the nearest cache.
    const Record& record = room_.records[layer];
    Size rows = record.reads == Record::kSequences ? batch_.count : batch_.rows();
    Size from_zero = batch_.steps ? batch_.step(0).rows : 0;
    for (Size row = 0; row < rows && !work_.is_stopped(); row += kChunk) {
      Size count = std::min(kChunk, rows - row);
      for (Size j = first_column; j < last_column; j += kPanelColumns) {
        record.add_gradient(row, count, row + count <= from_zero, j, gradient);
      }
    }
  }

 private:
  const Work& work_;
  Room room_;
  Batch batch_;
  std::vector<Chain> chains_;

  Size target_count() const {
    if (work_.arrays.has_step_targets) return batch_.rows();
    return batch_.is_finished() ? batch_.count : 0;
  }

  // Puts the mean of the networks' outputs in the place of the first one's.
  void average(Size rows) {
    if (chains_.size() == 1) return;
    for_units(rows, work_.arrays.outputs, [&](Size r, Size j) {
      Vector total = {};
      for (const Chain& chain : chains_) total += load(chain.readout.outputs()[r] + j);
      store(outputs()[r] + j, total / Real(chains_.size()));
    });
  }

  // Gives each network its share of the gradient by that mean.
  void share_out(Size rows) {
    if (chains_.size() == 1) return;
    for_units(rows, work_.arrays.outputs, [&](Size r, Size j) {
      Vector share = load(outputs()[r] + j) / Real(chains_.size());
      for (const Chain& chain : chains_) store(chain.readout.outputs()[r] + j, share);
    });
  }
};

}  // namespace kernel
