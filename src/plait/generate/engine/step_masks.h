#pragma once

#include <exception>
#include <span>
#include <vector>

#include "plait/generate/engine/job.h"

namespace plait {

/// The token masks of one step. They are listed while the step is written, and computed only once the forward pass has
/// been launched, so that a GPU does not wait for them.
class StepMasks {
 public:
  void clear() {
    runs_.clear();
    rows_ = 0;
  }

  /// Lists the mask for a branch's token at index `position`, and returns its row. The job must outlive the step.
  int32_t add(Job& job, int32_t branch, int64_t position);

  /// The masks of the first `kept` tokens of the vocabulary. A matcher that throws fails its own job.
  std::span<const uint32_t> compute(int64_t vocabulary, int64_t kept);

 private:
  /// The masks of one branch, which has several if the step checks guesses.
  struct Run {
    Job* job;
    int32_t branch;
    int64_t first_position;
    int32_t first_row;
    int32_t rows = 0;
    std::exception_ptr failure{};
  };

  std::vector<Run> runs_;
  int32_t rows_ = 0;
  std::vector<uint32_t> words_;
};

}  // namespace plait
