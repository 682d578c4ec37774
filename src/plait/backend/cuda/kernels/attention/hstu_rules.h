#pragma once

// HSTU replaces softmax with the weights mask·scale·SiLU(alpha·(q·k + bias)). Its alpha and its `bias` are among the
// score rules, as is a boolean mask. Kernels multiply by its scale last, since f16 could not hold such small weights.

#include <numbers>

#include "plait/backend/cuda/kernels/attention/visibility.h"
#include "plait/backend/time_buckets.h"

namespace plait::cuda {

struct HstuRules {
  constexpr explicit operator bool() const { return applies; }

  PLAIT_DEVICE int time_bucket(const AttendingSequence& seq, int i, int j) const {
    const int64_t now = q_times(seq.index, seq.first_query + i).as<int64_t>();
    const int64_t then = k_times(seq.index, seq.first_key + j).as<int64_t>();
    const uint64_t gap = static_cast<uint64_t>(std::max(now, then)) - std::min(now, then);
    // This is the bucket, or the one before it.
    constexpr float kPerDoubling = std::numbers::ln2 / kTimeBucketWidth;
    const float estimate = log2f(fmaxf(static_cast<float>(gap), 1)) * kPerDoubling - 0.01F;
    const int bucket = std::min(static_cast<int>(estimate), last_bucket);
    return bucket < last_bucket && gap >= bucket_begins[bucket + 1] ? bucket + 1 : bucket;
  }

  PLAIT_DEVICE float relative_bias(const AttendingSequence& seq, int i, int j) const {
    const float by_position = position_bias != nullptr ? position_bias[j - i - seq.first_position] : 0;
    return time_bias != nullptr ? by_position + time_bias[time_bucket(seq, i, j)] : by_position;
  }

  bool applies = false;
  int group_size = 0;
  // The rest are optional.
  View multipliers;                      // A mask of floats.
  const float* position_bias = nullptr;  // Its middle, where a key has the query's position.
  const float* time_bias = nullptr;
  int last_bucket = 0;
  const uint64_t* bucket_begins = nullptr;
  View q_times;
  View k_times;
};

}  // namespace plait::cuda
