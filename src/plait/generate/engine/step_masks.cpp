#include "plait/generate/engine/step_masks.h"

#include <algorithm>

#include "plait/core/threads.h"

namespace plait {

int32_t StepMasks::add(Job& job, int32_t branch, int64_t position) {
  if (runs_.empty() || runs_.back().job != &job || runs_.back().branch != branch) {
    runs_.push_back({.job = &job, .branch = branch, .first_position = position, .first_row = rows_});
  }
  ++runs_.back().rows;
  return rows_++;
}

std::span<const uint32_t> StepMasks::compute(int64_t vocabulary, int64_t kept) {
  const int64_t width = mask_words(vocabulary);
  words_.resize(rows_ * width);
  parallel_for(std::ssize(runs_), [&](int64_t index) {
    Run& run = runs_[index];
    try {
      for (int32_t row = 0; row < run.rows; ++row) {
        run.job->search.value().fill_mask(run.job->branches[run.branch], run.first_position + row,
                                          std::span(words_).subspan((run.first_row + row) * width, width));
      }
    } catch (...) {
      run.failure = std::current_exception();
    }
  });
  for (const Run& run : runs_) {
    if (run.failure && !run.job->ended) run.job->fail(run.failure);
  }
  const int64_t kept_width = mask_words(kept);
  for (int64_t row = 1; kept_width < width && row < rows_; ++row)
    std::copy_n(&words_[row * width], kept_width, &words_[row * kept_width]);
  return std::span(words_).first(rows_ * kept_width);
}

}  // namespace plait
