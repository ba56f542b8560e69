// Running without learning: validation, and a model's forecasts.
#pragma once

#include "adapter.h"
#include "pass.h"

namespace kernel {

class Inference {
 public:
  // `outputs`, unless null, gets a row for each target, in the order of the sequences. Those start
  // from zero and are scored, or if there are `states`, go on from their rows of those.
  Inference(const Spec& spec, const Work& work, const Real* params, Real* outputs, Matrix states)
      : net_(spec, false),
        work_(work),
        arrays_(work.arrays),
        outputs_{outputs, arrays_.outputs},
        states_(states),
        places_(work.count + 1) {
    assign(net_, params);
    for (Size i = 0; i < work.count; ++i) {
      places_[i + 1] = places_[i] + (arrays_.has_step_targets ? arrays_.length(work.index[i]) : 1);
    }
  }

  Totals run() {
    auto on_tile = [&](Tape& tape, const Sequence* sequences, Size count) {
      tape.start(sequences, count, nullptr);
      return run_tile(tape);
    };
    return Pass(net_, work_, work_.count).run(0, work_.count, on_tile, [](const auto&, Size) {});
  }

 private:
  Network net_;
  const Work& work_;
  const Arrays& arrays_;
  Matrix outputs_, states_;
  std::vector<Size> places_;  // Of each sequence's first row of outputs.

  Totals run_tile(Tape& tape) {
    Totals totals;
    bool keeps_steps = outputs_.data && arrays_.has_step_targets;
    if (states_.data) tape.exchange(states_, false);
    if (keeps_steps && arrays_.mask) {  // For a first step that is hidden.
      tape.read_out();
      keep_firsts(tape);
    }
    do {
      tape.forward();
      if (keeps_steps) keep_steps(tape);
      if (outputs_.data && !keeps_steps && tape.batch().is_finished()) keep_firsts(tape);
      if (!states_.data) totals += tape.score();
    } while (!tape.batch().is_finished() && !work_.is_stopped());
    if (keeps_steps && arrays_.mask) repeat_where_hidden(tape.batch());
    if (states_.data) tape.exchange(states_, true);
    return totals;
  }

  Matrix outputs_of(const Sequence& sequence) const {
    return outputs_.from(places_[sequence.place]);
  }

  // Keeps the tape's row for each sequence as that sequence's first.
  void keep_firsts(const Tape& tape) const {
    const Batch& batch = tape.batch();
    for (Size r = 0; r < batch.count; ++r) {
      std::copy_n(tape.outputs()[r], arrays_.outputs, outputs_of(batch.sequences[r]).data);
    }
  }

  void keep_steps(const Tape& tape) const {
    const Batch& batch = tape.batch();
    for (Size t = 0; t < batch.steps; ++t) {
      Step step = batch.step(t);
      for (Size r = 0; r < step.rows; ++r) {
        const Sequence& sequence = batch.sequences[r];
        Size own = batch.source(step.first + r) - arrays_.starts[sequence.number];
        std::copy_n(step.of(tape.outputs())[r], arrays_.outputs, outputs_of(sequence)[own]);
      }
    }
  }

  void repeat_where_hidden(const Batch& batch) const {
    for (Size r = 0; r < batch.count; ++r) {
      Size number = batch.sequences[r].number;
      Matrix own = outputs_of(batch.sequences[r]);
      for (Size t = 1; t < arrays_.length(number); ++t) {
        if (arrays_.is_visible(arrays_.starts[number] + t)) continue;
        std::copy_n(own[t - 1], arrays_.outputs, own[t]);
      }
    }
  }
};

}  // namespace kernel
