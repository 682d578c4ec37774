#pragma once

// Float weights, as the streaming kernel multiplies by them.
//
// Lane (g, t) loads vector t of every 32 inputs, from rows g and g + 8 of a tile. The matrix instruction expects
// another order, but x is read in the same order as the weights, so the sum is the same.

#include "plait/backend/cuda/kernels/matmul/tiles.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {

/// A step's inputs, in shared memory.
template <class T>
struct StagedRows {
  PLAIT_DEVICE bool has_tile(int tile) const { return tile == 0 || tile * kTileRows < count; }
  /// Rows past the end repeat the last, and their results are never stored.
  PLAIT_DEVICE const T* row(int index) const { return first + std::min(index, count - 1) * stride; }
  PLAIT_DEVICE const T* lanes_row(int tile) const { return row(tile * kTileRows + thread_index() % kWarp / 4); }

  const T* first;
  int stride;
  int count;
};

/// A tile's sums, by row of x and then row of weights.
using TileSums = std::array<std::array<float, kTileOutputs>, kTileRows>;

/// A lane's share of a tile's sums.
struct TensorCoreSums {
  static constexpr int kParts = 1;

  PLAIT_DEVICE void spill(std::array<TileSums, kParts>& parts, int g, int t) const {
    PLAIT_UNROLL
    for (int i = 0; i < 4; ++i) parts[0][2 * t + i % 2][g + i / 2 * 8] = values[i];
  }

  std::array<float, 4> values{};
};

/// Tensor cores would round f32, so there each lane sums its own vectors for all the rows.
struct LaneSums {
  static constexpr int kParts = 4;

  PLAIT_DEVICE void spill(std::array<TileSums, kParts>& parts, int g, int t) const {
    PLAIT_UNROLL
    for (int i = 0; i < 2 * kTileRows; ++i) parts[t][i / 2][g + i % 2 * 8] = values[i / 2][i % 2];
  }

  std::array<std::array<float, 2>, kTileRows> values{};
};

template <class T>
struct FloatWeights {
  static constexpr bool kIsF32 = std::is_same_v<T, float>;
  using Input = T;
  using Sums = std::conditional_t<kIsF32, LaneSums, TensorCoreSums>;
  /// Each row has two lines of the cache in a step.
  static constexpr int kStepInputs = 256 / sizeof(T);
  static constexpr int kRuns = kStepInputs / kWarp;
  /// It puts the rows that are read together in different banks.
  static constexpr int kInputPadding = 32;
  /// For one tile of rows. More would spill registers.
  static constexpr int kResidentBlocks = kIsF32 ? 2 : 3;

  struct Table {};
  using Tile = std::array<const T*, 2>;
  using Step = std::array<std::array<std::conditional_t<kIsF32, FloatVector, Quad>, 2>, kRuns>;

  PLAIT_DEVICE const float* gains(const std::byte*) const { return nullptr; }
  PLAIT_DEVICE const int32_t* order(const std::byte*) const { return nullptr; }
  template <int>
  PLAIT_DEVICE void fill(Table&) const {}

  PLAIT_DEVICE Tile tile(const std::byte* matrix, int index) const {
    const T* first = reinterpret_cast<const T*>(matrix) + thread_index() % 4 * kVectorSize;
    const int g = thread_index() % kWarp / 4;
    return {first + shape.plain_row(index, g) * stride, first + shape.plain_row(index, g + 8) * stride};
  }

  PLAIT_DEVICE void prefetch_step(const Tile& tile, int step) const {
    const int input = step * kStepInputs + thread_index() % 2 * kStepInputs / 2;
    if (input < shape.inputs) prefetch((thread_index() % 4 < 2 ? tile[0] : tile[1]) + input);
  }

  PLAIT_DEVICE Step load(const Tile& tile, int step) const {
    Step loaded{};
    PLAIT_UNROLL
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int input = step * kStepInputs + i / 2 * kWarp;
      if (input >= shape.inputs) continue;
      if constexpr (kIsF32) {
        loaded[i / 2][i % 2] = load_vector(tile[i % 2] + input);
      } else {
        loaded[i / 2][i % 2] = stream_quad(tile[i % 2] + input);
      }
    }
    return loaded;
  }

  template <size_t kRowTiles>
  PLAIT_DEVICE void add(std::array<Sums, kRowTiles>& sums, const Step& step, const Table&,
                        const StagedRows<T>& x) const {
    PLAIT_UNROLL
    for (int r = 0; r < int{kRowTiles}; ++r) {
      if (!x.has_tile(r)) break;
      PLAIT_UNROLL
      for (int run = 0; run < kRuns; ++run)
        add_run(sums[r], step[run][0], step[run][1], x, r, run * kWarp + thread_index() % 4 * kVectorSize);
    }
  }

  TileShape shape;
  int64_t stride;

 private:
  static PLAIT_DEVICE void add_run(TensorCoreSums& sums, const Quad& upper, const Quad& lower, const StagedRows<T>& x,
                                   int tile, int input) {
    const Quad inputs = load_quad(x.lanes_row(tile) + input);
    multiply_add<T>(sums.values, {upper[0], lower[0], upper[1], lower[1]}, inputs[0], inputs[1]);
    multiply_add<T>(sums.values, {upper[2], lower[2], upper[3], lower[3]}, inputs[2], inputs[3]);
  }

  static PLAIT_DEVICE void add_run(LaneSums& sums, const FloatVector& upper, const FloatVector& lower,
                                   const StagedRows<T>& x, int tile, int input) {
    PLAIT_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      if (tile * kTileRows + row >= x.count) break;
      const FloatVector inputs = load_vector(x.row(tile * kTileRows + row) + input);
      PLAIT_UNROLL
      for (int i = 0; i < kVectorSize; ++i) {
        sums.values[row][0] += upper[i] * inputs[i];
        sums.values[row][1] += lower[i] * inputs[i];
      }
    }
  }
};

}  // namespace plait::cuda
