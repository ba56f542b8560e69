// A tile of sequences, packed so that each takes only its own steps.
//
// Time comes first, and the longest sequence first within a step. So those that reach step `t` are
// the first `rows(t)`, and sequence `r` has that step in row `first_row(t) + r`. A sequence has one
// more row after its last step, where its last state goes.
#pragma once

#include <numeric>

#include "loss.h"

namespace cfc {

// How a network reads a gap in time. `cfc.Spec` describes the two constants.
struct Clock {
  Real dt_zero, time_scale;

  Real read(Real dt) const { return (dt < dt_zero / 1000 ? dt_zero : dt) / time_scale; }
};

class Batch {
 public:
  std::vector<Size> order;      // Each sequence's place among those that were given.
  std::vector<Size> sequences;  // And its number among all.
  Size begin = 0, steps = 0;    // The stretch of time that is gathered.
  std::vector<Real> dt;
  std::vector<char> hidden;
  Targets targets;

  // There is room for `tile` sequences, with so many steps together.
  Batch(const Arrays& arrays, Size tile, Size most_steps)
      : dt(most_steps + tile),
        hidden(dt.size()),
        targets(arrays, arrays.has_step_targets ? most_steps : tile),
        arrays_(arrays) {}

  Size count() const { return order.size(); }
  Size length(Size r) const { return arrays_.length(sequences[r]); }
  Size first_row(Size t) const { return first_rows_[t]; }
  Size rows(Size t) const { return t < steps ? first_rows_[t + 2] - first_rows_[t + 1] : 0; }
  bool is_finished() const { return begin + steps >= length(0); }

  // Where the targets of step `t` start, if every step has one.
  Size first_target(Size t) const { return first_row(t + 1) - first_row(1); }

  // Takes the `count` sequences at `index`.
  void choose(const std::int32_t* index, Size count) {
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](Size a, Size b) {
      return arrays_.length(index[a]) > arrays_.length(index[b]);
    });
    sequences.clear();
    for (Size place : order) sequences.push_back(index[place]);
    has_target_.assign(count, false);
    begin = steps = 0;
  }

  // Gathers their next steps, `stretch` at most, and writes the inputs to `x`.
  void advance(Size stretch, Clock clock, Matrix x) {
    begin += steps;
    steps = std::min(stretch, length(0) - begin);
    lay_out();
    for (Size r = 0; r < rows(0); ++r) {
      Size sequence = sequences[r], own = std::min(steps, length(r) - begin);
      for (Size t = 0; t < own; ++t) {
        Size from = arrays_.starts[sequence] + begin + t, to = first_row(t) + r;
        gather_step(from, to, clock, x[to]);
        bool is_scored = !hidden[to] && begin + t >= arrays_.unscored[sequence];
        if (arrays_.has_step_targets) targets.gather(from, first_target(t) + r, is_scored);
        has_target_[r] |= is_scored;
      }
      std::fill_n(x[first_row(own) + r], arrays_.features, 0);
      if (!arrays_.has_step_targets) targets.gather(sequence, r, has_target_[r]);
    }
  }

 private:
  const Arrays& arrays_;
  std::vector<Size> first_rows_;
  std::vector<char> has_target_;

  void lay_out() {
    first_rows_.assign(1, 0);
    for (Size t = 0, reaching = count(); t <= steps; ++t) {
      while (length(reaching - 1) < begin + std::max<Size>(t, 1)) --reaching;
      first_rows_.push_back(first_rows_.back() + reaching);
    }
  }

  // What is hidden may be NaN, so it is never read.
  void gather_step(Size from, Size to, Clock clock, Real* x) {
    hidden[to] = arrays_.mask && !arrays_.mask[from];
    dt[to] = hidden[to] ? 0 : clock.read(arrays_.dt ? arrays_.dt[from] : 1);
    if (hidden[to]) {
      std::fill_n(x, arrays_.features, 0);
    } else {
      std::copy_n(arrays_.x + from * arrays_.features, arrays_.features, x);
    }
  }
};

}  // namespace cfc
