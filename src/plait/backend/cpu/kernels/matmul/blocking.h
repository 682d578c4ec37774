#pragma once

#include <algorithm>
#include <array>

#include "plait/backend/cpu/simd/vector.h"
#include "plait/core/integers.h"

namespace plait::cpu::PLAIT_ISA {

/// How matmul divides its work. The choice affects only speed, never a result.
struct Blocking {
  // For many rows, which are multiplied in bands of several tiles:

  /// Every band reads all the weights. With this many rows in a band, the arithmetic hides that reading.
#ifdef PLAIT_BYTE_DOT
  int64_t band_rows = 132;
#else
  int64_t band_rows = 72;
#endif
  /// The most bytes of activations in a band: about half the L2 cache of a core with vectors this wide. Longer rows are
  /// summed in several runs.
  int64_t band_bytes = kLanes == 16 ? 560 * kKiB : 256 * kKiB;

  // For a single tile of rows, which reads the weights as a few sequential streams:

  /// How many bytes ahead each stream is prefetched.
  int64_t stream_ahead = kKiB;
  /// The bytes of weights in a task. Prefetching restarts with each task, which favours long tasks; but other threads
  /// can take over a slow thread's work only if there are enough tasks.
  int64_t stream_task_bytes = kMiB;
  /// The most panels that are read at once.
  int64_t streams = 4;
};

/// The default, and variants for other caches and prefetchers. Each variant changes a setting for many rows and a
/// setting for a single tile, and the two cases are tuned separately.
constexpr auto kBlockings = std::to_array<Blocking>({
    {},
    {.band_rows = 36, .stream_ahead = 2 * kKiB},
    {.band_rows = 96, .stream_ahead = 4 * kKiB},
    {.band_rows = 144, .stream_task_bytes = 256 * kKiB},
    {.band_bytes = 128 * kKiB, .stream_task_bytes = 8 * kMiB},
    {.band_rows = 144, .band_bytes = 1200 * kKiB, .stream_ahead = 4 * kKiB, .streams = 2},
    {.band_rows = 48, .band_bytes = 256 * kKiB, .stream_ahead = 8 * kKiB, .streams = 1},
});

constexpr int64_t kMaxBandRows = std::ranges::max(kBlockings, {}, &Blocking::band_rows).band_rows;

}  // namespace plait::cpu::PLAIT_ISA
