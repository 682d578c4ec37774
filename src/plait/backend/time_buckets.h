#pragma once

// HSTU puts a gap in time in bucket ⌊ln max(1, gap) / 0.301⌋. Rounding would misplace gaps at the edges, so every
// device compares them with whole numbers.

#include <cmath>
#include <cstdint>

#include "plait/backend/operators/hstu.h"

namespace plait {

constexpr long double kTimeBucketWidth = 0.301L;

/// The least gap of a bucket. No gap is in those beyond the last.
[[gnu::always_inline]] inline uint64_t time_bucket_begin(int bucket) {
  if (bucket >= ops::HstuAttention::kMaxTimeBuckets) return UINT64_MAX;
  return static_cast<uint64_t>(std::ceil(std::exp(kTimeBucketWidth * bucket)));
}

}  // namespace plait
