// Takes sequences through a network, with a tape for each thread.
//
// A batch is cut into tiles, which threads may take side by side. Every sum is taken in the order
// of the tiles, so the result is the same to the last bit for any number of threads.
#pragma once

#include "tape.h"

namespace kernel {

class Pass {
 public:
  using Tapes = std::vector<std::unique_ptr<Tape>>;

  Team team;

  // No tile has sequences of two batches.
  Pass(const Network& network, const Work& work, Size batch_size)
      : net_(network),
        work_(work),
        sequences_(longest_first(work.arrays, work.index, work.count, batch_size)),
        tile_(std::min({work.tile, work.count, batch_size})),
        most_steps_(tile_) {
    for (Size first = 0; first < work.count; first += batch_size) {
      Size steps = 0;  // A batch's first tile is its longest.
      for (Size i = first; i < std::min(work.count, first + tile_); ++i) {
        steps += std::min(work.stretch, sequences_[i].length);
      }
      most_steps_ = std::max(most_steps_, steps);
    }
  }

  // Calls `on_tile(tape, sequences, count)` for each tile of one batch, and then `on_round(tapes,
  // count)` whenever the tapes are full. Returns the sum of the tiles' totals.
  template <class OnTile, class OnRound>
  Totals run(Size first, Size end, OnTile on_tile, OnRound on_round) {
    Totals totals;
    while (first < end && !work_.is_stopped()) {
      Size tiles = prepare(end - first);
      team.run(tiles, [&](Size i) {
        Size start = first + i * tile_;
        totals_[i] = on_tile(*tapes_[i], &sequences_[start], std::min(tile_, end - start));
      });
      on_round(tapes_, tiles);
      for (Size i = 0; i < tiles; ++i) totals += totals_[i];
      first += tiles * tile_;
    }
    return totals;
  }

 private:
  const Network& net_;
  const Work& work_;
  std::vector<Sequence> sequences_;
  Size tile_, most_steps_;
  Tapes tapes_;
  std::vector<Totals> totals_;

  // Returns how many tiles of so many sequences the next round takes.
  Size prepare(Size sequences) {
    // With fewer multiply-adds a tile than this, threads lose more in meeting than they gain.
    constexpr Size kWorthSharing = 1 << 19;
    bool is_shared = net_.size * most_steps_ >= kWorthSharing;
    team.resize(is_shared ? std::max<Size>(1, work_.threads_now()) : 1);
    Size tiles = std::min(team.size(), (sequences + tile_ - 1) / tile_);
    while (Size(tapes_.size()) < tiles) {
      tapes_.push_back(std::make_unique<Tape>(net_, work_, tile_, most_steps_));
    }
    totals_.resize(tiles);
    return tiles;
  }
};

}  // namespace kernel
