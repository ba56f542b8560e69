// The losses, and the targets that they score.
#pragma once

#include "arrays.h"

namespace kernel {

// A loss that Python computes. It returns the weighted sum over `count` targets, and replaces
// their `outputs` by its gradient.
using LossCallback = double (*)(Size count, Real* outputs, const Real* y, const Real* weight);

// Each output counts by its `learnt` weight in the gradient, and by its `reported` one in the loss.
// The pinball loss has the fields of `swarm.quantiles.Pinball`.
struct Loss {
  enum Kind : Size { kMse, kBinaryCrossEntropy, kCrossEntropy, kPinball, kCallback } kind;
  const Real *learnt, *reported, *levels, *offsets;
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

struct Term {
  Real loss, slope;
};

inline Term squared_error(Real output, Real y) {
  Real error = output - y;
  return {error * error, 2 * error};
}

inline Term binary_cross_entropy(Real logit, Real y) {
  Real loss = std::max(logit, Real(0)) - logit * y + std::log1p(std::exp(-std::abs(logit)));
  return {loss, 1 / (1 + std::exp(-logit)) - y};
}

// Each of these returns one target's loss, and replaces its outputs by `weight` times the gradient.

// The mean of a term for each of the target's values that is not missing.
template <Term kTerm(Real, Real)>
Real by_output(const Loss& loss, Real* outputs, const Real* y, Size count, Real weight) {
  Real total = 0, share = Real(1) / std::count_if(y, y + count, [](Real v) { return v == v; });
  for (Size k = 0; k < count; ++k) {
    Term term = y[k] == y[k] ? kTerm(outputs[k], y[k]) : Term{};
    total += loss.reported[k] * term.loss;
    outputs[k] = share * weight * loss.learnt[k] * term.slope;
  }
  return share * total;
}

inline Real cross_entropy(const Loss& loss, Real* logits, const Real* y, Size count, Real weight) {
  Real largest = *std::max_element(logits, logits + count), odds = 0, mass = 0, total = 0;
  for (Size k = 0; k < count; ++k) {
    total += loss.learnt[k] * y[k] * (largest - logits[k]);
    odds += logits[k] = std::exp(logits[k] - largest);
    mass += loss.learnt[k] * y[k];
  }
  for (Size k = 0; k < count; ++k) {
    logits[k] = weight * (mass * logits[k] / odds - loss.learnt[k] * y[k]);
  }
  return total + mass * std::log(odds);
}

// Each of the target's `columns` has `levels` outputs. The loss is of them in order, which `errors`
// has room for, and the gradient is of them as they stand.
inline Real pinball(const Loss& loss, Real* outputs, const Real* y, Size columns, Size levels,
                    Real weight, Real* errors) {
  Size present = std::count_if(y, y + columns, [](Real v) { return v == v; });
  Real total = 0, share = Real(1) / (present * levels);
  for (Size c = 0; c < columns; ++c, outputs += levels) {
    if (y[c] != y[c]) {
      std::fill_n(outputs, levels, 0);
      continue;
    }
    for (Size k = 0; k < levels; ++k) {
      Real error = outputs[k] + loss.offsets[c * levels + k] - y[c];
      outputs[k] = share * weight * ((error > 0) - loss.levels[k]);
      Size place = k;
      for (; place > 0 && errors[place - 1] > error; --place) errors[place] = errors[place - 1];
      errors[place] = error;
    }
    for (Size k = 0; k < levels; ++k) {
      total += loss.reported[c] * errors[k] * ((errors[k] > 0) - loss.levels[k]);
    }
  }
  return share * total;
}

// The targets of some outputs, a row for each.
class Targets {
 public:
  Targets(const Arrays& arrays, Size most)
      : arrays_(arrays),
        weight_(most),
        y_(most * arrays.columns),
        outputs_(most * arrays.outputs) {}

  void gather(Size from, Size to, bool is_scored) {
    Size count = arrays_.columns;
    Real weight = weight_[to] = !is_scored ? 0 : arrays_.weight ? arrays_.weight[from] : 1;
    for (Size k = 0; k < count; ++k) {
      y_[to * count + k] = weight > 0 ? arrays_.y[from * count + k] : 0;
    }
  }

  // Adds up the loss of the first `targets`, and replaces `outputs` by its gradient.
  Totals score(const Loss& loss, Size targets, Matrix outputs) {
    Totals totals;
    Size count = arrays_.outputs;
    if (loss.kind == Loss::kCallback) totals.loss = call_back(loss.callback, targets, outputs);
    for (Size i = 0; i < targets; ++i) {
      if (Real weight = weight_[i]; weight > 0) {
        Real each = score_one(loss, outputs[i], &y_[i * arrays_.columns], weight);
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

  Real score_one(const Loss& loss, Real* outputs, const Real* y, Real weight) {
    Size count = arrays_.outputs, columns = arrays_.columns;
    switch (loss.kind) {
      case Loss::kMse: return by_output<squared_error>(loss, outputs, y, count, weight);
      case Loss::kBinaryCrossEntropy:
        return by_output<binary_cross_entropy>(loss, outputs, y, count, weight);
      case Loss::kCrossEntropy: return cross_entropy(loss, outputs, y, count, weight);
      case Loss::kPinball:
        return pinball(loss, outputs, y, columns, count / columns, weight, outputs_.data());
      default: return 0;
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

}  // namespace kernel
