#pragma once

// A row of scores is summarised in groups, by many blocks at once. The one block that then chooses the row's tokens
// reads the summaries, and only those groups that may hold a token that it wants.

#include <cmath>

#include "plait/backend/cuda/kernels/sampling/ranking.h"

namespace plait::cuda {

/// A warp's lane holds every 32nd score of a group.
using LaneScores = std::array<float, 4>;
constexpr int kGroupTokens = kWarp * std::tuple_size_v<LaneScores>;

struct alignas(sizeof(Quad)) GroupSummary {
  /// `lane_token` is the token of the lane's first score.
  static PLAIT_DEVICE GroupSummary of(const LaneScores& scores, int lane_token, float temperature) {
    uint64_t key = 0;
    PLAIT_UNROLL
    for (size_t i = 0; i < scores.size(); ++i) key = Max()(key, Ranked::of(scores[i], lane_token + i * kWarp).key);
    const Ranked best{warp_reduce(key, Max())};
    const float peak = best.score() == -kInfinity ? 0 : best.score();
    const auto mass_at = [&](float divisor) {
      float sum = 0;
      PLAIT_UNROLL
      for (const float score : scores) sum += expf((score - peak) / divisor);
      return warp_reduce(sum, Plus());
    };
    const float mass = mass_at(1);
    return {best, mass, temperature == 1 ? mass : mass_at(temperature)};
  }

  Ranked best;
  float mass;           // Σ exp(score - best)
  float tempered_mass;  // Σ exp((score - best) / temperature)
};

/// Scores with their summaries. Both read as if each shift had been subtracted in turn, which keeps their order.
struct RowScores {
  constexpr int groups() const { return (size + kGroupTokens - 1) / kGroupTokens; }

  PLAIT_DEVICE float shifted(float score) const { return score - first_shift - second_shift; }
  PLAIT_DEVICE float operator[](int64_t token) const { return shifted(scores[token]); }
  PLAIT_DEVICE float peak_of(int64_t group) const { return shifted(summaries[group].best.score()); }

  template <int kThreads>
  PLAIT_DEVICE Ranked best() const {
    const Ranked best = next_best<kThreads>(groups(), {}, [&](int64_t group) { return summaries[group].best; });
    return Ranked::of(shifted(best.score()), best.item());
  }

  /// Σ exp(score - peak)
  template <int kThreads>
  PLAIT_DEVICE double mass(float peak) const {
    return ThreadBlock<kThreads>::template sum<double>(
        groups(), [&](int64_t group) { return summaries[group].mass * expf(peak_of(group) - peak); });
  }

  const float* scores;
  const GroupSummary* summaries;
  int size;
  float first_shift = 0;
  float second_shift = 0;
};

}  // namespace plait::cuda
