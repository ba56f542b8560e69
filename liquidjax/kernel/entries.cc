// What Python calls: an epoch of training, validation, forecasts, and JAX's random draws.

#include <new>

#include "inference.h"
#include "training.h"

namespace kernel {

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

bool infer(const Spec* spec, const Work* work, const Real* params, Real* outputs, Real* states,
           Size state_size, Totals* totals) {
  Matrix rows = {states, state_size};
  return attempt(totals, [&] { return Inference(*spec, *work, params, outputs, rows).run(); });
}

// `jax.random.fold_in`, of each of `count` keys with each of `each` numbers.
void fold_keys(const Key* keys, Size count, const std::uint32_t* data, Size each, Key* folded) {
  for (Size i = 0; i < count * each; ++i) folded[i] = fold_in(keys[i / each], data[i % each]);
}

// Row i is `jax.random.uniform(keys[i], (columns,))`.
void draw_rows(const Key* keys, Size rows, Size columns, Real* draws) {
  for (Size i = 0; i < rows; ++i) {
    for (Size j = 0; j < columns; j += kLanes) {
      Vector drawn = uniform(keys[i], j);
      Size count = std::min<Size>(kLanes, columns - j);
      std::memcpy(draws + i * columns + j, &drawn, count * sizeof(Real));
    }
  }
}

int vector_bytes() { return kVectorBytes; }

// Of each struct that `structs.py` mirrors, in its order.
extern const Size struct_bytes[] = {
    sizeof(LayerSpec), sizeof(Block), sizeof(CellSpec), sizeof(ChainSpec), sizeof(Update),
    sizeof(List<Real>), sizeof(Spec), sizeof(Arrays), sizeof(Loss), sizeof(Work),
    sizeof(Epoch), sizeof(Rule), sizeof(State), sizeof(Totals)};

}  // extern "C"
#pragma GCC visibility pop

}  // namespace kernel
