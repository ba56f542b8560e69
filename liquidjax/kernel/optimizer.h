// One step: clipping by global norm, then optax's AdamW or SGD, or any rule that Python computes.
#pragma once

#include "network.h"

namespace kernel {

// Replaces a flat gradient by the update to the flat `params`, clipping included.
using RuleCallback = void (*)(Real* gradient, const Real* params);

struct Rule {
  enum Kind : Size { kAdamW, kSgd, kCallback } kind;
  double learning_rate, gradient_clip, weight_decay, momentum, epsilon, input_l1;
  RuleCallback callback;
};

// Flat vectors of `size`, in JAX's order. A rule that is called back keeps its own moments.
struct State {
  Size size, steps;
  Real *params, *mean, *variance;
};

struct Norms {
  double gradient, update;
};

inline double squared_norm(const Real* values, Size count) {
  Vector squares = {};
  Size i = 0;
  for (; i + kLanes <= count; i += kLanes) squares += load(values + i) * load(values + i);
  for (; i < count; ++i) squares[0] += values[i] * values[i];
  return sum(squares);
}

class Optimizer {
 public:
  Optimizer(Trainee& trainee, const Rule& rule, State& state, Team& team)
      : trainee_(trainee), rule_(rule), state_(state), team_(team) {
    if (state.mean) mean_ = trainee.packed(state.mean);
    if (state.variance) variance_ = trainee.packed(state.variance);
  }

  // Takes the trainee's gradient, and clears it. `weight` is the batch's, and `factor` is on the
  // learning rate.
  Norms step(Real weight, Real factor) {
    ++state_.steps;
    Real norm = norm_of([&](Size first, Size end) {
      return squared_norm(trainee_.gradient.data + first, end - first);
    }) / weight;
    Real clip = rule_.gradient_clip, scale = (norm < clip ? 1 : clip / norm) / weight;
    double update = rule_.kind == Rule::kAdamW ? adamw(scale, factor)
                    : rule_.kind == Rule::kSgd ? sgd(scale, factor)
                                               : call_back(weight, factor);
    if (rule_.input_l1 > 0) trainee_.shrink_inputs(rule_.learning_rate * factor * rule_.input_l1);
    return {norm, update};
  }

  // The gradient so far, in JAX's order.
  Real* flat_gradient() {
    flat_.resize(state_.size);
    trainee_.unpack(trainee_.gradient, flat_.data());
    return flat_.data();
  }

  void save() {
    trainee_.unpack(trainee_.weights, state_.params);
    if (state_.mean) trainee_.unpack(mean_, state_.mean);
    if (state_.variance) trainee_.unpack(variance_, state_.variance);
  }

 private:
  Trainee& trainee_;
  const Rule& rule_;
  State& state_;
  Team& team_;
  Buffer mean_, variance_;
  std::vector<Real> flat_;
  std::vector<double> squares_;

  // The root of the sum of `squares(first, end)` over parts of the weights. The parts are the same
  // for any number of threads, and so is the rounding.
  template <class Squares>
  double norm_of(Squares squares) {
    constexpr Size kPart = 1 << 13;
    squares_.resize((trainee_.size + kPart - 1) / kPart);
    team_.run(squares_.size(), [&](Size i) {
      squares_[i] = squares(i * kPart, std::min(trainee_.size, (i + 1) * kPart));
    });
    double total = 0;
    for (double part : squares_) total += part;
    return std::sqrt(total);
  }

  // Adds `update(i, gradient, weights)` to each vector of the weights, and returns the norm of it.
  template <class Update>
  double descend(Update update) {
    Real *gradient = trainee_.gradient.data, *all = trainee_.weights.data;
    return norm_of([=](Size i, Size end) {
      Update own = update;  // A local copy, so that its constants can stay in registers.
      Vector squares = {};
      for (Real *g = gradient, *w = all; i < end; i += kLanes) {
        Vector weights = load(w + i), change = own(i, load(g + i), weights);
        store(w + i, weights + change);
        store(g + i, Vector{});
        squares += change * change;
      }
      return sum(squares);
    });
  }

  // m = β₁ m + (1 − β₁) g,  v = β₂ v + (1 − β₂) g²,  θ −= η (m̂ / (√v̂ + ε) + λ θ)
  double adamw(Real scale, Real factor) {
    constexpr double kB2 = 0.999;
    Real b1 = rule_.momentum, rate = rule_.learning_rate * factor, decay = rule_.weight_decay;
    Real unbias_m = 1 / (1 - std::pow(b1, state_.steps)), epsilon = rule_.epsilon;
    Real unbias_v = 1 / (1 - std::pow(kB2, state_.steps));
    Real *means = mean_.data, *variances = variance_.data;
    return descend([=](Size i, Vector g, Vector weights) {
      g *= scale;
      Vector m = b1 * load(means + i) + (1 - b1) * g;
      Vector v = Real(kB2) * load(variances + i) + Real(1 - kB2) * g * g;
      store(means + i, m);
      store(variances + i, v);
      return -rate * (m * unbias_m / (sqrt(v * unbias_v) + epsilon) + decay * weights);
    });
  }

  // m = g + β m,  θ −= η m
  double sgd(Real scale, Real factor) {
    Real momentum = rule_.momentum, rate = rule_.learning_rate * factor, *means = mean_.data;
    return descend([=](Size i, Vector g, Vector) {
      Vector m = scale * g + momentum * load(means + i);
      store(means + i, m);
      return -rate * m;
    });
  }

  double call_back(Real weight, Real factor) {
    Real* flat = flat_gradient();
    for (Size i = 0; i < state_.size; ++i) flat[i] /= weight;
    trainee_.unpack(trainee_.weights, state_.params);
    rule_.callback(flat, state_.params);
    Buffer updates = trainee_.packed(flat);
    return descend([&](Size i, Vector, Vector) { return factor * load(updates.data + i); });
  }
};

}  // namespace kernel
