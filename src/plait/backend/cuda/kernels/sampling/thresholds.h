#pragma once

// The cut-offs of top-k and top-p, found without sorting. All threads of a block make every call together.

#include <cmath>

#include "plait/backend/cuda/kernels/sampling/ranking.h"

namespace plait::cuda {

constexpr float kLowest = std::numeric_limits<float>::lowest();

/// Up to this many values, it is quickest for a thread to compare one with all the others.
constexpr int kFewValues = 128;

/// What a value counts for. A weight is from 0 to 1.
enum class Worth : uint8_t { one, its_weight };

/// Sums in fixed point, which do not depend on the order of their terms.
class Histogram {
 public:
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr float kOne = 0x1p40F;

  PLAIT_DEVICE void clear(int bin) { low_[bin] = high_[bin] = 0; }
  PLAIT_DEVICE uint64_t operator[](int bin) const { return uint64_t{high_[bin]} << 32 | low_[bin]; }

  /// In two halves, since shared memory has no quick atomic sum of 64 bits.
  PLAIT_DEVICE void add(int bin, uint64_t term) {
    const auto low = static_cast<uint32_t>(term);
    const bool carries = low != 0 && atomic_add(&low_[bin], low) > ~low;
    const uint32_t high = static_cast<uint32_t>(term >> 32) + (carries ? 1 : 0);
    if (high != 0) atomic_add(&high_[bin], high);
  }

 private:
  std::array<uint32_t, kBins> low_;
  std::array<uint32_t, kBins> high_;
};

template <int kThreads>
class Thresholds {
 public:
  /// The highest threshold such that the values that reach it are worth `goal`. If there is none, the lowest float.
  /// Values of -inf are worth nothing.
  PLAIT_OUT_OF_LINE float for_goal(const float* values, int count, double goal, Worth worth) {
    return count <= kFewValues ? by_comparing(values, count, goal, worth) : by_digits(values, count, goal, worth);
  }

  /// A cheap lower bound on the kth highest of `value(i)`, and close to it: the kth highest among the maxima of a few
  /// times k sets of them.
  template <class Value>
  PLAIT_DEVICE float bound_on_kth(int count, int k, const Value& value) {
    const int sets = std::min(std::min(3 * k, count), +kThreads);
    if (k > sets) return kLowest;
    const int thread = thread_index();
    peaks_[thread] = Threads::fold(count, +kLowest, value, Max());
    sync_block();
    for (int other = thread + sets; thread < sets && other < kThreads; other += sets)
      peaks_[thread] = fmaxf(peaks_[thread], peaks_[other]);
    sync_block();
    return by_comparing(peaks_.data(), sets, k, Worth::one);
  }

 private:
  using Threads = ThreadBlock<kThreads>;

  static PLAIT_DEVICE float worth_of(float value, Worth worth) { return worth == Worth::one ? 1 : value; }

  static PLAIT_DEVICE float by_comparing(const float* values, int count, double goal, Worth worth) {
    float threshold = kLowest;
    for (int i = thread_index(); i < count; i += kThreads) {
      const float own = values[i];
      double reached = 0;
      PLAIT_UNROLL_SOME
      for (int other = 0; other < count; ++other) reached += values[other] >= own ? worth_of(values[other], worth) : 0;
      if (reached >= goal) threshold = fmaxf(threshold, own);
    }
    return block_reduce<kThreads>(threshold, Max());
  }

  /// Radix selection. Each pass sorts into bins the values that start with the threshold's digits so far.
  PLAIT_DEVICE float by_digits(const float* values, int count, double goal, Worth worth) {
    uint64_t lacking = Max()(static_cast<uint64_t>(goal * Histogram::kOne), uint64_t{1});
    // All weights start with the same two bits. Skipping those spreads them over more bins, so fewer atomics collide.
    const bool weighs = worth == Worth::its_weight;
    uint32_t digits = weighs ? order_of(0) : 0;
    PLAIT_NO_UNROLL
    for (int known = weighs ? 2 : 0; known < 32; known += Histogram::kDigitBits) {
      const int shift = std::max(32 - known - Histogram::kDigitBits, 0);
      const uint32_t known_bits = ~(~0U >> known);
      for (int bin = thread_index(); bin < Histogram::kBins; bin += kThreads) histogram_.clear(bin);
      sync_block();
      Threads::each(
          count, [&](int64_t i) { return values[i]; },
          [&](int64_t, float value) {
            if (value == -kInfinity || (order_of(value) & known_bits) != digits) return;
            histogram_.add((order_of(value) & ~known_bits) >> shift,
                           static_cast<uint64_t>(worth_of(value, worth) * Histogram::kOne));
          });
      sync_block();
      const uint64_t total = Threads::scan(
          Histogram::kBins, [&](int64_t i) { return histogram_[Histogram::kBins - 1 - i]; },
          [&](int64_t i, uint64_t own, uint64_t above) {
            if (above >= lacking || above + own < lacking) return;
            digit_ = Histogram::kBins - 1 - i;
            above_digit_ = above;
          });
      if (total < lacking) return kLowest;
      digits |= digit_ << shift;
      lacking -= above_digit_;
    }
    return score_of(digits);
  }

  Histogram histogram_;
  uint32_t digit_;
  uint64_t above_digit_;
  std::array<float, kThreads> peaks_;
};

}  // namespace plait::cuda
