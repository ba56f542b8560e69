// A linear map of the last cell's output, or of the mean of its outputs so far.
#pragma once

#include "record.h"

namespace kernel {

class Readout {
 public:
  // `by_step` is whether every step has outputs, or only each sequence.
  Readout(bool is_pooled, bool by_step, Room& room)
      : is_pooled_(is_pooled),
        by_step_(by_step),
        units_(room.next_layer().inputs),
        read_(room.for_sequences(units_)),
        d_read_(room.for_sequences(units_)),
        shown_(is_pooled ? room.for_sequences(units_) : read_),
        record_(by_step ? room.record(room.for_steps(units_), Record::kSteps)
                        : room.record(read_, Record::kSequences)) {}

  // Where the last cell is to write its output.
  Matrix shown() const { return shown_; }

  // A row for each target. The backward pass takes them to be the gradient by those outputs.
  Matrix outputs() const { return record_.slopes; }

  void start(Size count) { fill(read_, count, units_, 0); }

  // Gives each sequence a row of outputs, as it now stands.
  void read_out(Size count) { record_.layer->apply(read_, units_, count, outputs()); }

  void forward(const Step& step) {
    Real share = share_of(step);
    for_units(is_pooled_ ? step.rows : 0, units_, [&](Size r, Size j) {
      Vector mean = load(read_[r] + j);
      store(read_[r] + j, mean + share * (load(shown_[r] + j) - mean));
    });
    if (!by_step_) return;
    copy(read_, step.rows, units_, step.of(record_.inputs));
    record_.apply(step, step.of(outputs()));
  }

  void start_backward(Size count) {
    if (by_step_) return fill(d_read_, count, units_, 0);
    record_.layer->pull_back(record_.layer->to_inputs, outputs(), count, d_read_, false);
  }

  // Writes the gradient by the last cell's output at this step to `d`.
  void backward(const Step& step, Matrix d) {
    if (by_step_) record_.pull_back(step, d_read_, true);
    Real share = share_of(step);
    for_units(step.rows, units_, [&](Size r, Size j) {
      Vector d_read = load(d_read_[r] + j);
      store(d[r] + j, share * d_read);
      store(d_read_[r] + j, (1 - share) * d_read);
    });
  }

 private:
  bool is_pooled_, by_step_;
  Size units_;
  Matrix read_, d_read_, shown_;
  Record record_;

  // How far what is read moves towards a step's output.
  Real share_of(const Step& step) const { return is_pooled_ ? Real(1) / (step.number + 1) : 1; }
};

}  // namespace kernel
