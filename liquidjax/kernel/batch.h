// A tile of sequences, gathered from a `sequences.Arrays`, and its outputs' loss.
#pragma once

#include "matrix.h"

namespace cfc {

// `dt`, `mask` and `weight` may be null. `labels` is the length, or 1 for one target a sequence.
struct Arrays {
  Size length, labels, features, outputs;
  const Real *x, *dt;
  const bool* mask;
  const Real *y, *weight;
  const std::int32_t *starts, *unscored;
};

// A loss that Python computes. It returns the weighted sum over `count` targets, and replaces
// their `outputs` by its gradient.
using LossCallback = double (*)(Size count, Real* outputs, const Real* y, const Real* weight);

struct Loss {
  enum Kind : Size { kMse, kCrossEntropy, kCallback } kind;
  LossCallback callback;
};

struct Totals {
  double loss = 0, weight = 0;
  Size positions = 0;  // Targets with a weight above zero.

  void operator+=(const Totals& other) {
    loss += other.loss;
    weight += other.weight;
    positions += other.positions;
  }
};

// Each of these returns one target's loss, and replaces its outputs by `weight` times the gradient.

inline Real mse(Real* outputs, const Real* y, Size count, Real weight) {
  Real total = 0, share = Real(1) / count;
  for (Size k = 0; k < count; ++k) {
    Real error = outputs[k] - y[k];
    total += error * error;
    outputs[k] = 2 * share * weight * error;
  }
  return share * total;
}

inline Real binary_cross_entropy(Real& logit, Real y, Real weight) {
  Real loss = std::max(logit, Real(0)) - logit * y + std::log1p(std::exp(-std::abs(logit)));
  logit = weight * (1 / (1 + std::exp(-logit)) - y);
  return loss;
}

inline Real cross_entropy(Real* logits, const Real* y, Size count, Real weight) {
  if (count == 1) return binary_cross_entropy(*logits, *y, weight);
  Real largest = *std::max_element(logits, logits + count), odds = 0, mass = 0, loss = 0;
  for (Size k = 0; k < count; ++k) {
    loss += y[k] * (largest - logits[k]);
    odds += logits[k] = std::exp(logits[k] - largest);
    mass += y[k];
  }
  for (Size k = 0; k < count; ++k) logits[k] = weight * (mass * logits[k] / odds - y[k]);
  return loss + mass * std::log(odds);
}

// Time comes first: step `t` of sequence `r` is at `t * rows + r`, and so is its target.
class Batch {
 public:
  Size rows = 0;
  std::vector<Real> dt;
  std::vector<char> hidden;

  Batch(const Arrays& arrays, Size tile)
      : dt(arrays.length * tile),
        hidden(dt.size()),
        arrays_(arrays),
        weight_(arrays.labels * tile),
        y_(weight_.size() * arrays.outputs),
        outputs_(y_.size()) {}

  // Takes the `count` sequences at `index`, and writes their inputs to `x`.
  void gather(const std::int32_t* index, Size count, Matrix x) {
    rows = count;
    for (Size r = 0; r < rows; ++r) {
      bool has_target = false;
      for (Size t = 0; t < arrays_.length; ++t) {
        Size from = arrays_.starts[index[r]] + t, to = t * rows + r;
        gather_step(from, to, x[to]);
        bool is_scored = !hidden[to] && t >= arrays_.unscored[index[r]];
        if (arrays_.labels == arrays_.length) gather_target(from, to, is_scored);
        has_target |= is_scored;
      }
      if (arrays_.labels != arrays_.length) gather_target(index[r], r, has_target);
    }
  }

  // Adds up the loss, and replaces `outputs` by its gradient.
  Totals score(const Loss& loss, Matrix outputs) {
    Totals totals;
    Size targets = arrays_.labels * rows, count = arrays_.outputs;
    bool is_own = loss.kind != Loss::kCallback;
    if (!is_own) totals.loss = call_back(loss.callback, targets, outputs);
    for (Size i = 0; i < targets; ++i) {
      if (Real weight = weight_[i]; weight > 0) {
        const Real* y = &y_[i * count];
        Real each = !is_own                   ? 0
                    : loss.kind == Loss::kMse ? mse(outputs[i], y, count, weight)
                                              : cross_entropy(outputs[i], y, count, weight);
        totals += {weight * each, weight, 1};
      } else {
        std::fill_n(outputs[i], count, 0);
      }
    }
    return totals;
  }

 private:
  const Arrays& arrays_;
  std::vector<Real> weight_, y_, outputs_;

  // What is hidden may be NaN, so it is never read.
  void gather_step(Size from, Size to, Real* x) {
    hidden[to] = arrays_.mask && !arrays_.mask[from];
    dt[to] = hidden[to] ? 0 : arrays_.dt ? arrays_.dt[from] : 1;
    if (hidden[to]) {
      std::fill_n(x, arrays_.features, 0);
    } else {
      std::copy_n(arrays_.x + from * arrays_.features, arrays_.features, x);
    }
  }

  void gather_target(Size from, Size to, bool is_scored) {
    Size count = arrays_.outputs;
    Real weight = weight_[to] = !is_scored ? 0 : arrays_.weight ? arrays_.weight[from] : 1;
    for (Size k = 0; k < count; ++k) {
      y_[to * count + k] = weight > 0 ? arrays_.y[from * count + k] : 0;
    }
  }

  double call_back(LossCallback callback, Size targets, Matrix outputs) {
    Size count = arrays_.outputs;
    for (Size i = 0; i < targets; ++i) std::copy_n(outputs[i], count, &outputs_[i * count]);
    double total = callback(targets, outputs_.data(), y_.data(), weight_.data());
    for (Size i = 0; i < targets; ++i) std::copy_n(&outputs_[i * count], count, outputs[i]);
    return total;
  }
};

}  // namespace cfc
