// A low-rank adapter: each of some frozen matrices W is run as W + s A B, and A and B are trained.
//
// The sum is formed once for a batch, which costs less than two more products at each step. With G
// for the gradient by the sum, that by A is s G Bᵀ, and that by B is s Aᵀ G.
#pragma once

#include <optional>

#include "network.h"

namespace kernel {

class Adapter final : public Trainee {
 public:
  Adapter(Network& network, const Real* factors) : network_(network), spec_(network.spec) {
    for (const Update& update : spec_.updates) {
      count_ += (update.rows + update.columns) * update.rank;
    }
    size = whole_vectors(count_);
    weights = packed(factors);
    gradient = Buffer(1, size);
    flat_ = Buffer(1, spec_.frozen.count);
  }

  // Gives the network its adapted weights.
  void merge() {
    std::copy(spec_.frozen.begin(), spec_.frozen.end(), flat_.data);
    for_terms([&](const Update& update, Real* row, Size a, Size b) {
      add_scaled(row, update.scale * weights.data[a], weights.data + b, update.columns);
    });
    network_.assign(flat_.data);
  }

  // Takes the network's gradient, and clears it.
  void collect() {
    network_.unpack(network_.gradient, flat_.data);
    std::fill_n(network_.gradient.data, network_.size, 0);
    for_terms([&](const Update& update, Real* row, Size a, Size b) {
      gradient.data[a] = update.scale * dot(row, weights.data + b, update.columns);
      add_scaled(gradient.data + b, update.scale * weights.data[a], row, update.columns);
    });
  }

  Buffer packed(const Real* flat) const override {
    Buffer own(1, size);
    std::copy_n(flat, count_, own.data);
    return own;
  }

  void unpack(const Matrix& own, Real* flat) const override { std::copy_n(own.data, count_, flat); }

 private:
  Network& network_;
  const Spec& spec_;
  Size count_ = 0;
  Buffer flat_;  // The network's weights or their gradient, in JAX's order.

  // Calls `visit(update, row, a, b)` with row i of each W, and where A[i, k] and row k of B are.
  template <class Visit>
  void for_terms(Visit visit) const {
    for (const Update& update : spec_.updates) {
      for (Size i = 0; i < update.rows; ++i) {
        Real* row = flat_.data + update.start + i * update.columns;
        for (Size k = 0; k < update.rank; ++k) {
          visit(update, row, update.a + i * update.rank + k, update.b + k * update.columns);
        }
      }
    }
  }

  static void add_scaled(Real* to, Real factor, const Real* from, Size count) {
    for (Size j = 0; j < count; j += kLanes) {
      Vector own = load(to + j);
      store(to + j, first_lanes(count - j, own + factor * load(from + j), own));
    }
  }

  static double dot(const Real* a, const Real* b, Size count) {
    Vector total = {};
    for (Size j = 0; j < count; j += kLanes) {
      total = first_lanes(count - j, total + load(a + j) * load(b + j), total);
    }
    return sum(total);
  }
};

// Gives a network the weights that `params` stand for. If they are an adapter's, it returns that.
inline std::optional<Adapter> assign(Network& network, const Real* params) {
  std::optional<Adapter> adapter;
  if (network.spec.updates.count) {
    adapter.emplace(network, params).merge();
  } else {
    network.assign(params);
  }
  return adapter;
}

}  // namespace kernel
