#pragma once

// Nothing here sorts: the cut-offs of top-k and top-p are found by bisecting on a threshold. All threads of a block
// make every call together.

#include <bit>
#include <cmath>

#include "plait/backend/cuda/kernels/sampling/ranking.h"
#include "plait/backend/operands.h"

namespace plait::cuda {

constexpr float kLowest = std::numeric_limits<float>::lowest();

/// Tokens in order of id, with their scores or, after `weigh_and_filter`, their weights. A token that a filter has
/// removed has -inf.
template <int kThreads>
class Candidates {
 public:
  using Threads = ThreadBlock<kThreads>;
  using Peaks = std::array<float, kThreads>;

  /// Takes the tokens that are not banned, or with 0 < k, only the k best and a few more.
  PLAIT_DEVICE Candidates(const float* scores, int64_t size, int64_t k, float* values, int32_t* tokens, Peaks& shared)
      : scores_(scores), size_(size), values_(values), tokens_(tokens) {
    take_from(0 < k && k <= kThreads ? bound_on_kth(scores, size, static_cast<int>(k), shared) : kLowest);
  }

  /// Applies top-k, turns scores into weights, of which the highest is 1, and applies top-p and min-p.
  PLAIT_DEVICE void weigh_and_filter(float peak, const Selection& selection) {
    const int64_t k = selection.kept_by_top_k();
    const float least = 0 < k && k < count_ ? kth_highest(k) : kLowest;
    const auto weight_of = [&](int32_t, float score) {
      return score >= least ? expf((score - peak) / selection.temperature) : -kInfinity;
    };
    revalue(weight_of);
    const float min_kept_weight = selection.min_kept > 1 ? kth_highest(selection.min_kept) : kInfinity;
    if (selection.top_p < 1) {
      const double total = mass();
      if (count_ > kThreads) {
        // Tokens that are lighter than this weigh less in all than top-p leaves out, so the bisection can do without
        // them. They are most of a model's vocabulary. The half allows for rounding.
        const auto negligible = static_cast<float>((1 - selection.top_p) * total / static_cast<double>(count_));
        take_from(fmaxf(least, peak + selection.temperature * logf(fminf(negligible, min_kept_weight) / 2)));
        revalue(weight_of);
      }
      keep_top_mass(selection.top_p * total, min_kept_weight);
    }
    const float lightest = fminf(selection.min_p, min_kept_weight);
    if (selection.min_p > 0) revalue([&](int32_t, float weight) { return weight >= lightest ? weight : -kInfinity; });
  }

  /// Sets the value of each remaining token to `value_of(token, its value)`.
  template <class Value>
  PLAIT_DEVICE void revalue(const Value& value_of) const {
    for (int64_t i = thread_index(); i < count_; i += kThreads) {
      if (values_[i] > -kInfinity) values_[i] = value_of(tokens_[i], values_[i]);
    }
    sync_block();
  }

  /// Calls `visit(rank, token)` for at most `count` tokens, highest value first and among ties by id.
  template <class Visit>
  PLAIT_DEVICE void visit_best(int count, const Visit& visit) const {
    Ranked best;
    for (int rank = 0; rank < count; ++rank) {
      best = next_best<kThreads>(count_, best, [&](int64_t i) {
        return values_[i] > -kInfinity ? Ranked::of(values_[i], tokens_[i]) : Ranked{0};
      });
      if (best.item() < 0) return;
      visit(rank, best.item());
    }
  }

  PLAIT_DEVICE Choice draw(double fraction) const {
    const double total = mass();
    int64_t chosen = 0;
    Threads::scan(
        count_, [&](int64_t i) { return double{fmaxf(values_[i], 0)}; },
        [&](int64_t i, double weight, double before) {
          if (weight > 0 && before <= fraction * total) chosen = i;
        });
    chosen = block_reduce<kThreads>(chosen, Max());
    return {tokens_[chosen], static_cast<float>(log(values_[chosen] / total))};
  }

  PLAIT_DEVICE double mass() const { return total_at_least(0, true); }

 private:
  /// Starts afresh from the scores that reach `floor`.
  PLAIT_DEVICE void take_from(float floor) {
    count_ = Threads::scan(
        size_, [&](int64_t token) { return int{scores_[token] >= floor}; },
        [&](int64_t token, int reaches, int place) {
          if (reaches == 0) return;
          values_[place] = scores_[token];
          tokens_[place] = static_cast<int32_t>(token);
        });
  }

  /// The total weight, or if not `weighed` the number, of the tokens whose value is at least `threshold`.
  PLAIT_DEVICE double total_at_least(float threshold, bool weighed) const {
    return Threads::template sum<double>(count_, [&](int64_t i) {
      return values_[i] < threshold ? 0 : weighed ? values_[i] : 1;
    });
  }

  /// The highest threshold for which `total_at_least` reaches `goal`. If there is none, the lowest float.
  PLAIT_DEVICE float threshold_for(double goal, bool weighed) const {
    uint32_t low = order_of(kLowest);
    uint32_t high = order_of(kInfinity);
    while (low + 1 < high) {
      const uint32_t middle = low + (high - low) / 2;
      (total_at_least(score_of(middle), weighed) >= goal ? low : high) = middle;
    }
    return score_of(low);
  }

  PLAIT_DEVICE float kth_highest(int64_t k) const { return threshold_for(static_cast<double>(k), false); }

  /// Keeps the smallest set of best tokens whose weight reaches `goal`, and every token that weighs
  /// at least `min_kept_weight`. Among ties, lower ids go first.
  PLAIT_DEVICE void keep_top_mass(double goal, float min_kept_weight) const {
    const float threshold = fminf(threshold_for(goal, true), 1);
    const double above = total_at_least(score_of(order_of(threshold) + 1), true);
    Threads::scan(
        count_, [&](int64_t i) { return int{values_[i] == threshold}; },
        [&](int64_t i, int ties, int earlier_ties) {
          const double kept = above + earlier_ties * double{threshold};
          const bool needed = ties == 1 ? kept < goal || kept == 0 : values_[i] > threshold;
          if (!needed && values_[i] < min_kept_weight) values_[i] = -kInfinity;
        });
  }

  /// A cheap lower bound on the kth highest score, and close to it: the kth highest among the maxima of many groups of
  /// scores.
  static PLAIT_DEVICE float bound_on_kth(const float* scores, int64_t size, int k, Peaks& peaks) {
    const int thread = thread_index();
    const int groups = std::min(4 * k, +kThreads);
    peaks[thread] = Threads::fold(size, +kLowest, [&](int64_t token) { return scores[token]; }, Max());
    sync_block();
    for (int other = thread + groups; thread < groups && other < kThreads; other += groups)
      peaks[thread] = fmaxf(peaks[thread], peaks[other]);
    sync_block();
    int reaching = 0;
    for (int other = 0; thread < groups && other < groups; ++other) reaching += peaks[other] >= peaks[thread] ? 1 : 0;
    return block_reduce<kThreads>(reaching >= k ? peaks[thread] : +kLowest, Max());
  }

  const float* scores_;
  int64_t size_;
  float* values_;
  int32_t* tokens_;
  int64_t count_ = 0;
};

}  // namespace plait::cuda
