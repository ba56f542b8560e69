// One epoch of training.
#pragma once

#include "adapter.h"
#include "optimizer.h"
#include "pass.h"

namespace kernel {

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

class Training {
 public:
  Training(const Spec& spec, const Work& work, const Epoch& epoch, const Rule& rule, State& state)
      : net_(spec, true),
        adapter_(assign(net_, state.params)),
        work_(work),
        epoch_(epoch),
        pass_(net_, work, epoch.batch_size),
        optimizer_(adapter_ ? static_cast<Trainee&>(*adapter_) : net_, rule, state, pass_.team) {
    constexpr Size kColumns = 3 * kPanelColumns;
    for (Size layer = 0; layer < spec.layers.count; ++layer) {
      for (Size j = 0, outputs = net_.layers[layer].outputs; j < outputs; j += kColumns) {
        parts_.push_back({layer, j, std::min(outputs, j + kColumns)});
      }
    }
  }

  Totals run() {
    Totals totals;
    net_.transpose(pass_.team);
    for (Size first = 0, steps = 0; first < work_.count; first += epoch_.batch_size) {
      Totals batch = add_gradient(first, std::min(work_.count, first + epoch_.batch_size));
      if (work_.is_stopped()) break;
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
  std::optional<Adapter> adapter_;
  const Work& work_;
  const Epoch& epoch_;
  Pass pass_;
  Optimizer optimizer_;
  std::vector<Part> parts_;

  Totals add_gradient(Size first, Size end) {
    auto there_and_back = [&](Tape& tape, const Sequence* sequences, Size count) {
      tape.start(sequences, count, &epoch_.dropout);
      tape.forward();
      Totals totals = tape.score();
      tape.backward();
      return totals;
    };
    auto add_up = [&](const Pass::Tapes& tapes, Size count) {
      pass_.team.run(parts_.size(), [&](Size k) {
        const Part& part = parts_[k];
        for (Size i = 0; i < count; ++i) {
          tapes[i]->add_gradient(part.layer, part.first, part.end, net_.gradient.data);
        }
      });
    };
    return pass_.run(first, end, there_and_back, add_up);
  }

  void step(const Totals& batch, Size number) {
    if (adapter_) adapter_->collect();
    Real* row = epoch_.trace + number * (4 + epoch_.tensors);
    const Real* gradient = epoch_.tensors ? optimizer_.flat_gradient() : nullptr;
    for (Size i = 0, first = 0; i < epoch_.tensors; first = epoch_.tensor_ends[i++]) {
      double squares = squared_norm(gradient + first, epoch_.tensor_ends[i] - first);
      row[4 + i] = std::sqrt(squares) / batch.weight;
    }
    Norms norms = optimizer_.step(batch.weight, epoch_.factors ? epoch_.factors[number] : 1);
    for (double value : {batch.weight, batch.loss, norms.gradient, norms.update}) *row++ = value;
    if (adapter_) adapter_->merge();
    net_.transpose(pass_.team);
  }
};

}  // namespace kernel
