// What Python calls: one network's epoch of training, its validation, and its first weights.
//
// A batch is cut into tiles, which threads may take side by side. Every sum is taken in the order
// of the tiles, so the result is the same to the last bit for any number of threads.

#include <new>

#include "optimizer.h"
#include "tape.h"

namespace cfc {

// The `count` sequences at `index`, a `tile` at a time, and `stretch` steps of them at a time. No
// such piece has more than `most_steps` in all. Python changes `*threads` as cores come free, and
// sets it to zero to stop the work.
struct Work {
  Arrays arrays;
  Loss loss;
  const std::int32_t* index;
  Size count, tile, stretch, most_steps;
  const Size* threads;
};

// `trace` gets a row a step: the batch's weight and loss, the norms of the gradient and of the
// update, and then the gradient's norm for each of the `tensors` that end at `tensor_ends`.
struct Epoch {
  Size batch_size;
  Dropout dropout;
  const Real* factors;  // On the learning rate, for each step, or null.
  Size tensors;
  const Size* tensor_ends;
  Real* trace;
};

// Takes sequences through a network, with a tape for each thread.
class Pass {
 public:
  Team team;

  Pass(const Network& network, const Work& work) : net_(network), work_(work) {}

  // Calls `on_tile(tape, first, count)` for each tile of these sequences, and then `on_round(tapes,
  // count)` whenever the tapes are full. Returns the sum of the tiles' totals.
  template <class OnTile, class OnRound>
  Totals run(Size first, Size end, OnTile on_tile, OnRound on_round) {
    Totals totals;
    while (first < end && threads() > 0) {
      Size tiles = prepare(end - first);
      team.run(tiles, [&](Size i) {
        Size start = first + i * work_.tile;
        totals_[i] = on_tile(tapes_[i], start, std::min(work_.tile, end - start));
      });
      on_round(tapes_.data(), tiles);
      for (Size i = 0; i < tiles; ++i) totals += totals_[i];
      first += tiles * work_.tile;
    }
    return totals;
  }

 private:
  const Network& net_;
  const Work& work_;
  std::vector<Tape> tapes_;
  std::vector<Totals> totals_;

  Size threads() const { return __atomic_load_n(work_.threads, __ATOMIC_RELAXED); }

  // Returns how many tiles of so many sequences the next round takes.
  Size prepare(Size sequences) {
    // With fewer multiply-adds a tile than this, threads lose more in meeting than they gain.
    constexpr Size kWorthSharing = 1 << 19;
    bool is_shared = net_.size * work_.most_steps >= kWorthSharing;
    team.resize(is_shared ? std::max<Size>(1, threads()) : 1);
    Size tiles = std::min(team.size(), (sequences + work_.tile - 1) / work_.tile);
    while (Size(tapes_.size()) < tiles) {
      tapes_.emplace_back(net_, work_.arrays, work_.tile, work_.most_steps);
    }
    totals_.resize(tiles);
    return tiles;
  }
};

class Training {
 public:
  Training(const Spec& spec, const Work& work, const Epoch& epoch, const Rule& rule, State& state)
      : net_(spec, state.params),
        work_(work),
        epoch_(epoch),
        pass_(net_, work),
        optimizer_(net_, rule, state, pass_.team) {
    constexpr Size kColumns = 3 * kPanelColumns;
    for (Size layer = 0; layer < net_.layer_count; ++layer) {
      for (Size j = 0, outputs = net_.all[layer].outputs; j < outputs; j += kColumns) {
        parts_.push_back({layer, j, std::min(outputs, j + kColumns)});
      }
    }
  }

  Totals run() {
    Totals totals;
    for (Size first = 0, steps = 0; first < work_.count; first += epoch_.batch_size) {
      Totals batch = add_gradient(first, std::min(work_.count, first + epoch_.batch_size));
      if (batch.weight > 0) step(batch, steps++);
      totals += batch;
    }
    optimizer_.save();
    return totals;
  }

 private:
  // Some columns of a layer, whose gradient one thread takes.
  struct Part {
    Size layer, first, end;
  };

  Network net_;
  const Work& work_;
  const Epoch& epoch_;
  Pass pass_;
  Optimizer optimizer_;
  std::vector<Part> parts_;

  Totals add_gradient(Size first, Size end) {
    auto there_and_back = [&](Tape& tape, Size start, Size count) {
      tape.start(work_.index + start, count, &epoch_.dropout);
      tape.forward(work_.stretch);
      Totals totals = tape.score(work_.loss);
      tape.backward();
      return totals;
    };
    auto add_up = [&](const Tape* tapes, Size count) {
      pass_.team.run(parts_.size(), [&](Size k) {
        for (Size i = 0; i < count; ++i) {
          const Part& part = parts_[k];
          tapes[i].add_gradient(part.layer, part.first, part.end, optimizer_.gradient.data);
        }
      });
    };
    return pass_.run(first, end, there_and_back, add_up);
  }

  void step(const Totals& batch, Size number) {
    Real* row = epoch_.trace + number * (4 + epoch_.tensors);
    const Real* gradient = epoch_.tensors ? optimizer_.flat_gradient() : nullptr;
    for (Size i = 0, first = 0; i < epoch_.tensors; first = epoch_.tensor_ends[i++]) {
      double squares = squared_norm(gradient + first, epoch_.tensor_ends[i] - first);
      row[4 + i] = std::sqrt(squares) / batch.weight;
    }
    Norms norms = optimizer_.step(batch.weight, epoch_.factors ? epoch_.factors[number] : 1);
    for (double value : {batch.weight, batch.loss, norms.gradient, norms.update}) *row++ = value;
  }
};

// Writes a tape's outputs to `outputs`, where each sequence has its own from its `places` on.
inline void keep_outputs(const Tape& tape, const Arrays& arrays, const Size* places,
                         Real* outputs) {
  const Batch& batch = tape.batch();
  auto keep = [&](Size target, Size r, Size step) {
    Real* to = outputs + (places[batch.order[r]] + step) * arrays.outputs;
    std::copy_n(tape.outputs()[target], arrays.outputs, to);
  };
  if (!arrays.has_step_targets) {
    for (Size r = 0; r < tape.target_count(); ++r) keep(r, r, 0);
    return;
  }
  for (Size t = 0; t < batch.steps; ++t) {
    for (Size r = 0; r < batch.rows(t); ++r) keep(batch.first_target(t) + r, r, batch.begin + t);
  }
}

// `outputs`, unless null, gets a row for each target, in the order of the sequences.
inline Totals validation(const Spec& spec, const Work& work, Real* params, Real* outputs) {
  Network network(spec, params);
  std::vector<Size> places = {0};
  for (Size i = 0; i < work.count; ++i) {
    Size targets = work.arrays.has_step_targets ? work.arrays.length(work.index[i]) : 1;
    places.push_back(places.back() + targets);
  }
  auto score = [&](Tape& tape, Size first, Size count) {
    Totals totals;
    tape.start(work.index + first, count, nullptr);
    while (!tape.batch().is_finished()) {
      tape.forward(work.stretch);
      if (outputs) keep_outputs(tape, work.arrays, &places[first], outputs);
      if (tape.target_count()) totals += tape.score(work.loss);
    }
    return totals;
  };
  return Pass(network, work).run(0, work.count, score, [](const Tape*, Size) {});
}

// Returns false if memory ran out.
template <class Run>
bool attempt(Totals* totals, Run run) {
  FlushToZero flush;
  try {
    *totals = run();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

#pragma GCC visibility push(default)
extern "C" {

bool train(const Spec* spec, const Work* work, const Epoch* epoch, const Rule* rule, State* state,
           Totals* totals) {
  return attempt(totals, [&] { return Training(*spec, *work, *epoch, *rule, *state).run(); });
}

bool validate(const Spec* spec, const Work* work, Real* params, Real* outputs, Totals* totals) {
  return attempt(totals, [&] { return validation(*spec, *work, params, outputs); });
}

// Row i is `jax.random.uniform(fold_in(key(seed), stream + i), (columns,))`.
void draw_rows(Size seed, Size stream, Size rows, Size columns, Real* draws) {
  for (Size i = 0; i < rows; ++i) {
    Key key = fold_in({0, std::uint32_t(seed)}, stream + i);
    for (Size j = 0; j < columns; j += kLanes) {
      Vector drawn = uniform(key, j);
      Size count = std::min<Size>(kLanes, columns - j);
      std::memcpy(draws + i * columns + j, &drawn, count * sizeof(Real));
    }
  }
}

int vector_bytes() { return kVectorBytes; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace cfc
