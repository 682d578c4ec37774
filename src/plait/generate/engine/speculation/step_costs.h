#pragma once

#include <array>
#include <cstdint>

namespace plait {

/// How a decoding step's time grows with its rows, learned from the steps that run.
///
/// Steps also slow down as contexts grow and as the machine gets busy. Two steps in a row share all that, so only their
/// ratio is learned from.
class StepCosts {
 public:
  /// A step with more rows is bound by arithmetic on any device, so that guesses gain nothing.
  static constexpr int64_t kMostRows = 256;

  StepCosts();

  /// The time of a step with so many rows, over that of a step with one fewer.
  double growth(int64_t rows) const;
  /// What the last step would have taken without its guesses, or 0 if there has been none.
  double plain_seconds() const { return plain_seconds_; }

  void record(int64_t sequences, int64_t rows, double seconds);

 private:
  struct TimedStep {
    int64_t sequences = 0;
    int64_t rows = 0;
    double seconds = 0;
  };

  double log_ratio(int64_t fewer_rows, int64_t more_rows) const;
  void learn(const TimedStep& smaller, const TimedStep& larger);

  std::array<double, kMostRows + 1> log_growth_{};
  std::array<int64_t, kMostRows + 1> samples_{};
  TimedStep last_;
  double plain_seconds_ = 0;
};

}  // namespace plait
