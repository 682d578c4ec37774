#include "plait/generate/engine/speculation/step_costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace plait {
namespace {

/// Until steps have been timed, each further row is taken to add a tenth of one row's step.
double assumed_log_growth(int64_t rows) {
  return std::log(static_cast<double>(rows + 9) / static_cast<double>(rows + 8));
}

}  // namespace

StepCosts::StepCosts() {
  for (int64_t rows = 2; rows <= kMostRows; ++rows) log_growth_[rows] = assumed_log_growth(rows);
}

double StepCosts::growth(int64_t rows) const { return std::exp(log_growth_[rows]); }

double StepCosts::log_ratio(int64_t fewer_rows, int64_t more_rows) const {
  return std::accumulate(log_growth_.begin() + fewer_rows + 1, log_growth_.begin() + more_rows + 1, 0.0);
}

void StepCosts::record(int64_t sequences, int64_t rows, double seconds) {
  if (rows >= kMostRows || seconds <= 0) return;
  const TimedStep step{sequences, rows, seconds};
  if (last_.sequences == sequences && last_.rows != rows) rows < last_.rows ? learn(step, last_) : learn(last_, step);
  last_ = step;
  plain_seconds_ = seconds / std::exp(log_ratio(sequences, rows));
  // A row that once seemed dear would otherwise never be tried again.
  constexpr double kForgotten = 0.005;
  double& next = log_growth_[rows + 1];
  next = std::min(next, std::lerp(next, assumed_log_growth(rows + 1), kForgotten));
}

/// Shares out the error of the predicted ratio among the rows by which the steps differ.
void StepCosts::learn(const TimedStep& smaller, const TimedStep& larger) {
  constexpr double kLargestError = 0.3;  // A step that the system interrupted must not count for much.
  constexpr int64_t kFirstSamples = 4;   // What the assumed growth counts as.
  constexpr int64_t kMostSamples = 24;
  const double error = std::log(larger.seconds / smaller.seconds) - log_ratio(smaller.rows, larger.rows);
  const double each =
      std::clamp(error, -kLargestError, kLargestError) / static_cast<double>(larger.rows - smaller.rows);
  for (int64_t rows = smaller.rows + 1; rows <= larger.rows; ++rows) {
    const auto samples = static_cast<double>(std::min(kFirstSamples + samples_[rows]++, kMostSamples));
    log_growth_[rows] = std::max(log_growth_[rows] + each / samples, 0.0);
  }
}

}  // namespace plait
