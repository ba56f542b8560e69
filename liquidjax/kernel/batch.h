// A tile of sequences, packed so that each takes only its own visible steps.
//
// A hidden step holds the state and has no target, so it is left out. Time comes first, and the
// longest sequence first within a step. So those that reach a step are the tile's first few.
#pragma once

#include "loss.h"

namespace kernel {

struct Sequence {
  Size place, number;  // Among those that were given, and among all.
  Size length;         // Its visible steps.
};

// The `count` sequences at `index`. Each `batch_size` of them are put in order, the longest first,
// so that a tile has sequences of about one length.
inline std::vector<Sequence> longest_first(const Arrays& arrays, const std::int32_t* index,
                                           Size count, Size batch_size) {
  std::vector<Sequence> all(count);
  for (Size i = 0; i < count; ++i) all[i] = {i, index[i], arrays.visible(index[i])};
  auto is_before = [](const Sequence& a, const Sequence& b) {
    return a.length != b.length ? a.length > b.length : a.place < b.place;
  };
  for (Size first = 0; first < count && (arrays.mask || arrays.lengths); first += batch_size) {
    std::sort(all.data() + first, all.data() + std::min(count, first + batch_size), is_before);
  }
  return all;
}

// One step of the first `rows` sequences of a tile.
struct Step {
  Size number;        // How many came before it.
  Size first, rows;   // Where it lies in a matrix that has a row for every step of every sequence.
  bool is_from_zero;  // Whether the state before it is zero.
  const Real* dt;

  Matrix of(const Matrix& steps) const { return steps.from(first); }
};

class Batch {
 public:
  const Sequence* sequences = nullptr;
  Size count = 0;
  Size steps = 0;  // In the stretch of time that is gathered.
  bool is_from_zero = true;
  Targets targets;

  // There is room for `tile` sequences, with so many steps together.
  Batch(const Arrays& arrays, Size tile, Size most_steps)
      : targets(arrays, arrays.has_step_targets ? most_steps : tile),
        arrays_(arrays),
        cursors_(tile),
        sources_(most_steps),
        first_rows_(most_steps + 1),
        dt_(most_steps) {}

  bool is_finished() const { return begin_ + steps >= sequences[0].length; }
  Size rows() const { return first_rows_[steps]; }

  // Which row of the arrays a row of the stretch is.
  Size source(Size row) const { return sources_[row]; }

  Step step(Size t) const {
    Size first = first_rows_[t], number = begin_ + t;
    return {number, first, first_rows_[t + 1] - first, is_from_zero && !number, &dt_[first]};
  }

  void choose(const Sequence* chosen, Size how_many) {
    sequences = chosen;
    count = how_many;
    begin_ = steps = 0;
    for (Size r = 0; r < count; ++r) {
      Size number = sequences[r].number;
      cursors_[r] = arrays_.starts[number];
      if (arrays_.has_step_targets) continue;
      targets.gather(number, r, arrays_.visible(number, arrays_.unscored[number]) > 0);
    }
  }

  // Goes on to their next steps, `stretch` at most. What is hidden may be NaN, and is never read.
  void advance(Size stretch) {
    begin_ += steps;
    steps = std::min(stretch, sequences[0].length - begin_);
    for (Size t = 0, row = 0; t < steps; first_rows_[++t] = row) {
      for (Size r = 0; r < count && sequences[r].length > begin_ + t; ++r) gather(r, row++);
    }
  }

  // Writes a step's first `features` inputs to `x`, and sends for those of the next.
  void read(const Step& step, Size features, Matrix x) const {
    constexpr Size kCacheLine = 64 / sizeof(Real);
    for (Size r = 0; r < step.rows; ++r) {
      std::copy_n(inputs(step.first + r), features, x[r]);
      const Real* next = inputs(std::min(step.first + step.rows + r, rows() - 1));
      for (Size j = 0; j < features; j += kCacheLine) __builtin_prefetch(next + j);
      __builtin_prefetch(next + features - 1);
    }
  }

 private:
  const Arrays& arrays_;
  Size begin_ = 0;
  std::vector<Size> cursors_, sources_, first_rows_;
  std::vector<Real> dt_;

  const Real* inputs(Size row) const { return arrays_.x + sources_[row] * arrays_.features; }

  void gather(Size r, Size row) {
    while (!arrays_.is_visible(cursors_[r])) ++cursors_[r];
    Size from = sources_[row] = cursors_[r]++, number = sequences[r].number;
    dt_[row] = arrays_.dt ? arrays_.dt[from] : 1;
    if (!arrays_.has_step_targets) return;
    targets.gather(from, row, from >= arrays_.starts[number] + arrays_.unscored[number]);
  }
};

}  // namespace kernel
