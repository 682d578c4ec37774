#pragma once

#include <span>

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {

/// Consecutive groups of rows, whose sizes only the GPU need know. Whatever the list holds, no group passes `rows`.
struct GroupList {
  struct Group {
    int index;  // `count` stands for the rows past the groups.
    int first_row;
    int rows;
    int first_band;
    int bands;
  };

  /// The rows must be at most this many.
  static constexpr int64_t kMaxRows = int64_t{1} << 30;

  static GroupList of_counts(std::span<const int32_t> counts, int64_t rows) {
    const int64_t count = std::ssize(counts);
    return {TensorView::contiguous(const_cast<int32_t*>(counts.data()), DType::int32, {count}, Device::cuda), false,
            static_cast<int>(count), static_cast<int>(rows)};
  }

  /// Each group is cut into `bands_of(its rows)` bands, and these are numbered throughout. Finds the group that has
  /// `band`. All threads of a block call this together, with `shared` in shared memory.
  template <int kThreads, class BandsOf>
  PLAIT_DEVICE Group with_band(Group& shared, int band, const BandsOf& bands_of) const {
    const auto group = [&](int64_t index, int64_t own, int64_t before) {
      const auto first = static_cast<int>(std::min<int64_t>(before & 0xFFFFFFFF, rows));
      return Group{static_cast<int>(index), first, std::min(static_cast<int>(own), rows - first),
                   static_cast<int>(before >> 32), static_cast<int>(own >> 32)};
    };
    // One scan counts both: bands in the high 32 bits, and rows in the low.
    const auto bands_and_rows = [&](int size) { return int64_t{bands_of(size)} << 32 | size; };
    const int64_t total = ThreadBlock<kThreads>::scan(
        count, [&](int64_t index) { return bands_and_rows(size_of(index)); },
        [&](int64_t index, int64_t own, int64_t before) {
          if (before >> 32 <= band && band < (before + own) >> 32) shared = group(index, own, before);
        });
    if (band < total >> 32) return shared;
    return group(count, bands_and_rows(static_cast<int>(rows - std::min<int64_t>(total & 0xFFFFFFFF, rows))), total);
  }

  PLAIT_DEVICE int size_of(int64_t index) const {
    const int64_t size = list(index).index() - (holds_ends && index > 0 ? list(index - 1).index() : 0);
    return static_cast<int>(std::min<int64_t>(std::max<int64_t>(size, 0), rows));
  }

  View list;
  bool holds_ends;  // Or else counts.
  int count;
  int rows;
};

}  // namespace plait::cuda
