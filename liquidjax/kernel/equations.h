// The equations of `cfc/equations.py`. Each gives its derivatives beside its value, so that the
// backward pass only multiplies. A derivative by one of a layer's outputs is called a slope.
#pragma once

#include "units.h"

namespace kernel {

// In the order of the names in `layouts.py`.
enum Mode : Size { kTau, kGated, kNoGate, kPure };
enum Activation : Size { kLecunTanh, kSilu, kRelu, kTanh, kGelu };

struct Activated {
  Vector value, slope;
};

// Without the activation's gain, which rides on the dropout mask.
template <Activation kActivation>
INLINED Activated activate(Vector x) {
  if constexpr (kActivation == kRelu) {
    return {at_least(x, 0), x > 0 ? splat(1) : splat(0)};
  } else if constexpr (kActivation == kSilu) {
    Vector s = sigmoid(x);
    return {x * s, s + x * s * (1 - s)};
  } else if constexpr (kActivation == kGelu) {
    Vector below = (1 + erf(x * Real(0.707106781186547524))) / 2;
    return {x * below, below + x * exp(-x * x / 2) * Real(0.398942280401432678)};
  } else {
    constexpr Real kScale = kActivation == kLecunTanh ? 0.666 : 1;
    Vector t = tanh(kScale * x);
    return {t, kScale * (1 - t * t)};
  }
}

// Past this exponent nothing is kept, and an infinite one would make the slopes NaN.
constexpr Real kLongest = 1e4;

struct Relaxed {
  Vector h, by_h;
  Maps<2> slopes;
};

// h' = g + (h − g) exp(−dt / τ), where g = tanh(u) and τ = tau_min + (tau_max − tau_min) σ(a).
INLINED Relaxed relax(Vector h, Real dt, Real tau_min, Real tau_max, Maps<2> maps) {
  auto [u, a] = maps;
  Vector goal = tanh(u), s = sigmoid(a), rise = (tau_max - tau_min) * s;
  Vector rate = 1 / (tau_min + rise), exponent = at_most(dt * rate, kLongest);
  Vector kept = exp(-exponent), left = (h - goal) * kept;
  Vector by_u = (1 - kept) * (1 - goal * goal), by_a = left * exponent * rate * rise * (1 - s);
  return {goal + left, kept, {by_u, by_a}};
}

struct Gated {
  Vector h;
  Maps<4> slopes;
};

// h' = (1 − s) tanh(u) + s tanh(v), where s = σ(a dt + b). With no gate, 1 − s becomes 1.
template <bool kHasGate>
INLINED Gated gated(Real dt, Maps<4> maps) {
  auto [u, v, a, b] = maps;
  Vector f = tanh(u), g = tanh(v), s = sigmoid(a * dt + b);
  Vector share = kHasGate ? 1 - s : splat(1), by_b = (kHasGate ? g - f : g) * s * (1 - s);
  return {share * f + s * g, {share * (1 - f * f), s * (1 - g * g), by_b * dt, by_b}};
}

struct Pure {
  Vector h, by_u, by_level, by_leak;
};

// h' = A − A u exp(−dt (|w| + |u|)), where A is the level and w the leak. As in JAX, |w| has the
// slope 1 at zero, which is where the leak starts.
INLINED Pure pure(Real dt, Vector level, Vector leak, Vector u) {
  Vector kept = exp(-dt * (abs(leak) + abs(u))), by_rate = level * u * kept * dt;
  Vector by_u = (u < 0 ? -by_rate : by_rate) - level * kept;
  return {level - level * u * kept, by_u, 1 - u * kept, leak < 0 ? -by_rate : by_rate};
}

}  // namespace kernel
