#pragma once

// A stable counting sort, in which each key has a block. It needs no memory and only one launch.

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {

/// A matrix of indices [tokens, top k], whose pairs (token, k) are numbered in row-major order.
class PairIndices {
 public:
  explicit PairIndices(const TensorView& matrix)
      : view_(matrix),
        top_k_(static_cast<int>(matrix.width())),
        count_(static_cast<int>(matrix.size())),
        is_flat_(matrix.strides[0] == matrix.width() * matrix.strides[1]) {
    constexpr int64_t kMaxPairs = int64_t{1} << 30;
    require(matrix.size() <= kMaxPairs, "a GPU routes at most ", kMaxPairs, " pairs at once, got ", matrix.size());
  }

  constexpr int count() const { return count_; }
  PLAIT_DEVICE int token_of(int pair) const { return pair / top_k_; }
  PLAIT_DEVICE int k_of(int pair) const { return pair % top_k_; }
  PLAIT_DEVICE View::Element operator[](int pair) const {
    return is_flat_ ? view_(0, pair) : view_(token_of(pair), k_of(pair));
  }

 private:
  View view_;
  int top_k_;
  int count_;
  bool is_flat_;
};

/// The index if it is from 0 to below `end`, and otherwise -1.
PLAIT_DEVICE int64_t index_below(int64_t index, int64_t end) { return 0 <= index && index < end ? index : -1; }

/// How many items have a lower key than a block's own, and how many have that key.
struct KeyRun {
  int first;
  int size;
};

/// Calls `place(item, run, how many earlier items have its key)` for each item whose key is the block's own. All
/// threads call this together. Each warp goes twice through a consecutive part of the items.
template <int kThreads, class KeyOf, class Place>
PLAIT_DEVICE KeyRun place_own_items(int items, const KeyOf& key_of, const Place& place) {
  constexpr int kTogether = 8;
  const int own = block_index();
  const int lane = thread_index() % kWarp;
  const int part = (items + kThreads - 1) / kThreads * kWarp;
  const int begin = thread_index() / kWarp * part;
  const int end = std::min(begin + part, items);
  const auto each_key = [&](const auto& visit) {
    PLAIT_NO_UNROLL
    for (int first = begin; first < end; first += kTogether * kWarp) {
      std::array<int, kTogether> keys;
      PLAIT_UNROLL
      for (int i = 0; i < kTogether; ++i) keys[i] = key_of(std::min(first + i * kWarp + lane, end - 1));
      PLAIT_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const int item = first + i * kWarp + lane;
        if (first + i * kWarp < end) visit(item, item < end ? keys[i] : own + 1);
      }
    }
  };

  // One sum counts both: lower keys in the high 32 bits, and the block's own in the low.
  int64_t counts = 0;
  each_key([&](int, int key) { counts += key < own ? int64_t{1} << 32 : key == own ? 1 : 0; });
  int64_t total = 0;
  auto earlier = static_cast<int>(shuffle(block_sum_before<kThreads>(counts, total), 0));
  const KeyRun run{static_cast<int>(total >> 32), static_cast<int>(total)};
  if (run.size == 0) return run;
  each_key([&](int item, int key) {
    const uint32_t lanes = ballot(key == own);
    if (key == own) place(item, run, earlier + count_bits(lanes & ((1U << lane) - 1)));
    earlier += count_bits(lanes);
  });
  return run;
}

/// How many of some ascending values are at most `bound`.
template <class ValueOf>
PLAIT_DEVICE int64_t count_up_to(int64_t bound, int64_t values, const ValueOf& value_of) {
  int64_t low = 0;
  while (low < values) {
    const int64_t middle = (low + values) / 2;
    if (value_of(middle) <= bound) {
      low = middle + 1;
    } else {
      values = middle;
    }
  }
  return low;
}

}  // namespace plait::cuda
