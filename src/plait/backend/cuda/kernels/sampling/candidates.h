#pragma once

#include <cmath>

#include "plait/backend/cuda/kernels/sampling/row_scores.h"
#include "plait/backend/cuda/kernels/sampling/thresholds.h"
#include "plait/backend/operands.h"

namespace plait::cuda {

/// Room for as many entries as a row has tokens, or groups.
struct CandidateMemory {
  float* values;
  int32_t* tokens;
  int32_t* groups;
};

/// Tokens in order of id, with their scores or, after `weigh_and_filter`, their weights. A token that a filter has
/// removed has -inf. All threads of a block make every call together.
template <int kThreads>
class Candidates {
 public:
  /// Takes the k best tokens and a few more. With k = 0, `weigh_and_filter` takes those that its filters might keep.
  PLAIT_DEVICE Candidates(const RowScores& row, int k, const CandidateMemory& memory, Thresholds<kThreads>& thresholds)
      : row_(row), values_(memory.values), tokens_(memory.tokens), groups_(memory.groups), thresholds_(thresholds) {
    if (k > 0) take_from(bound_on_kth(k));
  }

  /// Applies top-k, turns scores into weights, of which the highest is 1, and applies top-p and min-p.
  PLAIT_DEVICE void weigh_and_filter(float peak, const Selection& selection) {
    const Weight weight_of{peak, selection.temperature};
    const int k = selection.kept_by_top_k();
    const double row_mass = k == 0 ? take_for_filters(weight_of, selection) : 0;
    const float least = 0 < k && k < count_ ? kth_highest(k) : kLowest;
    revalue([&](int32_t, float score) { return score >= least ? weight_of(score) : -kInfinity; });
    const float min_kept_weight = selection.min_kept > 1 ? kth_highest(selection.min_kept) : kInfinity;
    if (selection.top_p < 1) keep_top_mass(selection.top_p * (k == 0 ? row_mass : mass()), min_kept_weight);
    const float lightest = fminf(selection.min_p, min_kept_weight);
    if (selection.min_p > 0) revalue([&](int32_t, float weight) { return weight >= lightest ? weight : -kInfinity; });
  }

  /// Sets the value of each remaining token to `value_of(token, its value)`.
  template <class Value>
  PLAIT_DEVICE void revalue(const Value& value_of) const {
    Threads::each(
        count_, [&](int64_t i) { return values_[i]; },
        [&](int64_t i, float value) {
          if (value > -kInfinity) values_[i] = value_of(tokens_[i], value);
        });
    sync_block();
  }

  /// Has one or more threads call `visit(rank, token)` for each of at most `count` tokens, ranked by the highest value
  /// and among ties by id.
  template <class Visit>
  PLAIT_DEVICE void visit_best(int count, const Visit& visit) const {
    const auto ranked = [&](int64_t i) { return values_[i] > -kInfinity ? Ranked::of(values_[i], i) : Ranked{0}; };
    if (count_ <= kFewValues) {
      for (int i = thread_index(); i < count_; i += kThreads) {
        const uint64_t own = ranked(i).key;
        int rank = 0;
        PLAIT_UNROLL_SOME
        for (int other = 0; other < count_; ++other) rank += ranked(other).key > own ? 1 : 0;
        if (own > 0 && rank < count) visit(rank, tokens_[i]);
      }
    } else {
      Ranked best;
      for (int rank = 0; rank < count && (best = next_best<kThreads>(count_, best, ranked)).item() >= 0; ++rank)
        visit(rank, tokens_[best.item()]);
    }
    sync_block();
  }

  PLAIT_DEVICE Choice draw(double fraction) const {
    const double total = whole_mass_ > 0 ? whole_mass_ : mass();
    const int64_t chosen =
        locate(count_, fraction * total - skipped_mass_, [&](int64_t i) { return fmaxf(values_[i], 0); }).index;
    return {tokens_[chosen], static_cast<float>(log(values_[chosen] / total))};
  }

  PLAIT_DEVICE double mass() const { return mass_above(0); }

 private:
  using Threads = ThreadBlock<kThreads>;

  struct Weight {
    PLAIT_DEVICE float operator()(float score) const { return expf((score - peak) / temperature); }
    /// A score whose weight is less than this. The half allows for rounding.
    PLAIT_DEVICE float score_below(float weight) const { return peak + temperature * logf(weight / 2); }

    float peak;
    float temperature;
  };

  struct Place {
    int64_t index;
    double mass_before;
  };

  /// With weights laid end to end, the one that covers `point`, or else the last that is not 0.
  template <class Each>
  static PLAIT_DEVICE Place locate(int count, double point, const Each& weight) {
    Place own{-1, 0};
    Threads::scan(
        count, [&](int64_t i) { return double{weight(i)}; },
        [&](int64_t i, double weight, double before) {
          if (weight > 0 && before <= point) own = {i, before};
        });
    const int64_t index = block_reduce<kThreads>(own.index, Max());
    return {index, block_reduce<kThreads>(own.index == index ? own.mass_before : 0, Max())};
  }

  /// Takes as few tokens as the filters and the draw allow, and returns the weight of the whole row.
  PLAIT_DEVICE double take_for_filters(const Weight& weight_of, const Selection& selection) {
    const auto group_mass = [&](int64_t i) { return row_.summaries[i].tempered_mass * weight_of(row_.peak_of(i)); };
    const double total = Threads::template sum<double>(row_.groups(), group_mass);
    if (selection.top_p >= 1 && selection.min_p <= 0 && selection.candidates == 0) {
      const Place drawn = locate(row_.groups(), selection.draw * total, group_mass);
      whole_mass_ = total;
      skipped_mass_ = drawn.mass_before;
      take_from_groups(1, [&](int64_t) { return drawn.index; }, kLowest);
      return total;
    }
    // Tokens that are lighter than this weigh less in all than top-p leaves out.
    const auto negligible = static_cast<float>((1 - selection.top_p) * total / row_.size);
    const float floor = fmaxf(weight_of.score_below(fminf(fmaxf(negligible, selection.min_p), 1)), kLowest);
    take_from(selection.min_kept > 1 ? fminf(floor, bound_on_kth(selection.min_kept)) : floor);
    return total;
  }

  PLAIT_DEVICE float bound_on_kth(int k) const {
    return thresholds_.bound_on_kth(row_.groups(), k, [&](int64_t group) { return row_.peak_of(group); });
  }

  /// Takes the tokens whose scores reach `floor`.
  PLAIT_DEVICE void take_from(float floor) {
    const int groups = Threads::scan(
        row_.groups(), [&](int64_t group) { return int{row_.peak_of(group) >= floor}; },
        [&](int64_t group, int reaches, int place) {
          if (reaches == 1) groups_[place] = static_cast<int32_t>(group);
        });
    take_from_groups(groups, [&](int64_t i) { return groups_[i]; }, floor);
  }

  template <class Group>
  PLAIT_DEVICE void take_from_groups(int groups, const Group& group, float floor) {
    const auto token_at = [&](uint32_t i) {
      return static_cast<int>(group(i / kGroupTokens) * kGroupTokens + i % kGroupTokens);
    };
    count_ = Threads::scan(
        groups * kGroupTokens, [&](int64_t i) { return int{token_at(i) < row_.size && row_[token_at(i)] >= floor}; },
        [&](int64_t i, int reaches, int place) {
          if (reaches == 0) return;
          tokens_[place] = token_at(i);
          values_[place] = row_[token_at(i)];
        });
  }

  PLAIT_DEVICE double mass_above(float threshold) const {
    return Threads::template sum<double>(count_, [&](int64_t i) { return values_[i] > threshold ? values_[i] : 0; });
  }

  PLAIT_DEVICE float kth_highest(int k) const { return thresholds_.for_goal(values_, count_, k, Worth::one); }

  /// Keeps the smallest set of best tokens whose weight reaches `goal`, and every token that weighs at least
  /// `min_kept_weight`. Among ties, lower ids go first.
  PLAIT_DEVICE void keep_top_mass(double goal, float min_kept_weight) const {
    const float threshold = thresholds_.for_goal(values_, count_, goal, Worth::its_weight);
    const double above = mass_above(threshold);
    Threads::scan(
        count_, [&](int64_t i) { return int{values_[i] == threshold}; },
        [&](int64_t i, int ties, int earlier_ties) {
          const double kept = above + earlier_ties * double{threshold};
          const bool needed = ties == 1 ? earlier_ties == 0 || kept < goal : values_[i] > threshold;
          if (!needed && values_[i] < min_kept_weight) values_[i] = -kInfinity;
        });
  }

  RowScores row_;
  float* values_;
  int32_t* tokens_;
  int32_t* groups_;
  Thresholds<kThreads>& thresholds_;
  int count_ = 0;
  // With no filter, only the group in which the draw falls is taken. These are the weights of the whole row, and of the
  // groups before that one.
  double whole_mass_ = 0;
  double skipped_mass_ = 0;
};

}  // namespace plait::cuda
