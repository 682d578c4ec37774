// Choosing tokens. Top-k and top-p never sort: each bisects for the threshold that its survivors reach.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/simd/math.h"
#include "plait/core/buffer.h"
#include "plait/core/integers.h"
#include "plait/core/threads.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

using Scores = std::span<const float>;

constexpr float kLowest = std::numeric_limits<float>::lowest();

thread_local Buffer scratch;

/// Calls `visit(first index, vector)` along `scores`, padded with -inf.
template <class Visit>
[[gnu::always_inline]] inline void for_vectors(Scores scores, const Visit& visit) {
  const int64_t size = std::ssize(scores);
  for (int64_t i = 0; i < size; i += kLanes) visit(i, load_some(&scores[i], size - i, splat(-kInfinity)));
}

template <class Term>
[[gnu::always_inline]] inline double sum_of(Scores scores, const Term& term) {
  // Short runs in f32 are exact enough, where one long one would lose the small terms.
  constexpr size_t kRun = size_t{64} * kLanes;
  double total = 0;
  for (size_t first = 0; first < scores.size(); first += kRun) {
    Floats sums{};
    for_vectors(scores.subspan(first, std::min(kRun, scores.size() - first)),
                [&](int64_t, Floats x) { sums += term(x); });
    total += sum_lanes(sums);
  }
  return total;
}

float highest(Scores scores) {
  Floats peaks = splat(-kInfinity);
  for_vectors(scores, [&](int64_t, Floats x) { peaks = max(peaks, x); });
  return max_lane(peaks);
}

/// Σ exp(score - peak). NaN if any score is NaN or +inf.
double mass_below(Scores scores, float peak) {
  return sum_of(scores, [&](Floats x) { return exp_nonpositive(x - peak); });
}

/// Calls `visit(index)` for each score that reaches `threshold`, in order.
template <class Visit>
void for_reaching(Scores scores, float threshold, const Visit& visit) {
  for_vectors(scores, [&](int64_t first, Floats x) {
    if (!any(x >= threshold)) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (x[lane] >= threshold) visit(first + lane);
    }
  });
}

/// The highest threshold for which the `worth` of the scores that reach it adds up to `goal`, else the lowest float.
template <class Worth>
float threshold_for(Scores scores, double goal, const Worth& worth) {
  // Maps floats to integers of the same order, and back.
  const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; };
  int32_t low = flip(as<int32_t>(kLowest));
  int32_t high = flip(as<int32_t>(kInfinity));
  while (low + 1 < high) {
    const int32_t middle = std::midpoint(low, high);
    const auto threshold = as<float>(flip(middle));
    const double reached = sum_of(scores, [&](Floats x) { return x >= threshold ? worth(x) : Floats{}; });
    (reached >= goal ? low : high) = middle;
  }
  return as<float>(flip(low));
}

float kth_highest(Scores scores, int64_t k) {
  return threshold_for(scores, static_cast<double>(k), [](Floats) { return splat(1.0F); });
}

/// The tokens still in the running, in order of id, with their scores or, later, their weights.
class Candidates {
 public:
  Candidates(float* values, int32_t* tokens) : values_(values), tokens_(tokens) {}

  /// Takes the `k` best tokens and their ties, or with k = 0, all that are not banned.
  void take_best(Scores scores, int64_t k) {
    const bool limited = k > 0 && k < std::ssize(scores);
    for_reaching(scores, limited ? bound_on_kth(scores, k) : kLowest, [&](int64_t token) {
      values_[count_] = scores[token];
      tokens_[count_++] = static_cast<int32_t>(token);
    });
    if (!limited) return;
    const float threshold = kth_highest(values(), k);
    keep([&](float score) { return score >= threshold; });
  }

  /// Scores become weights, of which the highest is 1.
  void weigh(float peak, float temperature) {
    for_vectors(values(), [&](int64_t i, Floats x) {
      store_some(values_ + i, count_ - i, exp_nonpositive((x - peak) / temperature));
    });
  }

  /// Keeps the smallest set of the best whose share of the mass reaches `p`. Among ties, lower ids go first.
  void keep_top_mass(float p) {
    const double goal = p * mass();
    const float threshold = std::min(threshold_for(values(), goal, [](Floats weight) { return weight; }), 1.0F);
    double kept = sum_of(values(), [&](Floats weight) { return weight > threshold ? weight : Floats{}; });
    keep([&](float weight) {
      if (weight != threshold) return weight > threshold;
      const bool needed = kept < goal || kept == 0;
      kept += weight;
      return needed;
    });
  }

  template <class Predicate>
  void keep(Predicate wanted) {
    int64_t kept = 0;
    for (int64_t i = 0; i < count_; ++i) {
      const float value = values_[i];
      values_[kept] = value;
      tokens_[kept] = tokens_[i];
      kept += wanted(value) ? 1 : 0;
    }
    count_ = kept;
  }

  Choice draw(double fraction) const {
    const double total = mass();
    double left = fraction * total;
    int64_t chosen = 0;
    for (int64_t i = 0; i < count_ && left >= 0; ++i) {
      if (values_[i] > 0) chosen = i;
      left -= values_[i];
    }
    return {tokens_[chosen], static_cast<float>(std::log(values_[chosen] / total))};
  }

 private:
  Scores values() const { return {values_, static_cast<size_t>(count_)}; }

  double mass() const {
    return sum_of(values(), [](Floats weight) { return max(weight, Floats{}); });
  }

  /// The kth highest among the peaks of many groups of scores is just below the kth highest score, and cheap to find.
  float bound_on_kth(Scores scores, int64_t k) const {
    const int64_t groups = round_up(8 * k, kLanes);
    if (2 * groups > std::ssize(scores)) return kLowest;
    std::fill_n(values_, groups, -kInfinity);
    float* peaks = values_;
    for_vectors(scores, [&](int64_t, Floats x) {
      store(peaks, max(load(peaks), x));
      peaks = peaks + kLanes == values_ + groups ? values_ : peaks + kLanes;
    });
    return kth_highest({values_, static_cast<size_t>(groups)}, k);
  }

  float* values_;
  int32_t* tokens_;
  int64_t count_ = 0;
};

void apply(const ScoreEdit& edit, std::span<float> scores) {
  float& score = scores[edit.token];
  if (edit.kind == ScoreEdit::Kind::ban_all) {
    std::ranges::fill(scores, -kInfinity);
  } else if (edit.kind == ScoreEdit::Kind::set) {
    score = edit.amount;
  } else if (score == -kInfinity) {
    return;
  } else if (edit.kind == ScoreEdit::Kind::add) {
    score = std::min(score + edit.amount, -kLowest);
  } else {
    score = std::min(score < 0 ? score * edit.amount : score / edit.amount, -kLowest);
  }
}

Choice choose(Scores logits, const Selection& selection, std::span<const ScoreEdit> edits) {
  const float top_logit = highest(logits);
  const double log_mass = std::log(mass_below(logits, top_logit));
  if (!std::isfinite(log_mass)) return {Choice::kNotFinite, 0};
  const auto with_own_probability = [&](int32_t token) {
    return Choice{token, static_cast<float>(logits[token] - top_logit - log_mass)};
  };
  if (selection.rule == Selection::Rule::given) return with_own_probability(selection.given_token);

  const int64_t size = std::ssize(logits);
  float* memory = ensure_capacity<float>(scratch, 3 * size);
  Scores scores = logits;
  float peak = top_logit;
  if (!edits.empty()) {
    const std::span edited(memory + 2 * size, logits.size());
    std::ranges::copy(logits, edited.begin());
    for (const ScoreEdit& edit : edits) apply(edit, edited);
    scores = edited;
    peak = highest(scores);
    if (peak == -kInfinity) return {Choice::kAllBanned, 0};
  }

  Choice choice{-1, 0};
  if (selection.rule == Selection::Rule::best) {
    for_reaching(scores, peak, [&](int64_t token) {
      if (choice.token < 0) choice.token = static_cast<int32_t>(token);
    });
    if (selection.renormalise) choice.log_prob = static_cast<float>(-std::log(mass_below(scores, peak)));
  } else {
    Candidates candidates(memory, reinterpret_cast<int32_t*>(memory + size));
    candidates.take_best(scores, selection.top_k);
    candidates.weigh(peak, selection.temperature);
    if (selection.top_p < 1) candidates.keep_top_mass(selection.top_p);
    if (selection.min_p > 0) candidates.keep([&](float weight) { return weight >= selection.min_p; });
    choice = candidates.draw(selection.draw);
  }
  return selection.renormalise ? choice : with_own_probability(choice.token);
}

}  // namespace

void select(const SelectArgs& args) {
  parallel_for(std::ssize(args.selections), [&](int64_t row) {
    const Selection& selection = args.selections[row];
    const Scores logits(args.logits.floats(row), args.logits.shape[1]);
    args.choices[row] = choose(logits, selection, args.edits.subspan(selection.first_edit, selection.edits));
  });
}

}  // namespace plait::cpu::PLAIT_ISA
