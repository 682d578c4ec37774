#pragma once

// The parts of attention's kernels that compute in f32, for any type and width. A block has a square of the scores, in
// which each warp has a few rows and each lane a column. Operands pass through shared memory a chunk at a time.

#include "plait/backend/cuda/kernels/attention/attention.h"

namespace plait::cuda {

/// All threads of a block must call its functions together.
struct FloatTiles {
  static constexpr int kSide = kWarp;
  static constexpr int kChunk = 2 * kWarp;
  static constexpr int kThreads = kSide * kChunk / kVectorSize;
  static constexpr int kOwnRows = kSide * kSide / kThreads;

  using ByOwnRow = std::array<float, kOwnRows>;
  /// A lane has two neighbouring channels of each chunk.
  using Sums = std::array<std::array<ByOwnRow, 2>, KvPages::kMaxHeadDim / kChunk>;
  /// The padding puts neighbouring rows in different banks.
  using Chunk = std::array<std::array<float, kChunk + 4>, kSide>;

  static PLAIT_DEVICE int row_of(int r) { return thread_index() / kWarp * kOwnRows + r; }
  static PLAIT_DEVICE int own_column() { return thread_index() % kWarp; }
  /// The row of an operand from which this thread loads.
  static PLAIT_DEVICE int loaded_row() { return thread_index() / (kChunk / kVectorSize); }
  static PLAIT_DEVICE int loaded_channel() { return thread_index() % (kChunk / kVectorSize) * kVectorSize; }

  /// The columns that any row sees, where lane r has what row r sees.
  static PLAIT_DEVICE Interval columns_of(SeenColumns seen) {
    return seen.joined([](int value) { return warp_reduce(value, Max()); });
  }

  /// The products of the square's rows and columns. Each thread passes the `loaded_row` of both.
  PLAIT_DEVICE ByOwnRow products(const OperandRow& row, const OperandRow& column, int width) {
    ByOwnRow products{};
    for (int first = 0; first < width; first += kChunk) {
      const FloatVector of_row = row.load(first + loaded_channel());
      const FloatVector of_column = column.load(first + loaded_channel());
      sync_block();
      store_vector(&rows[loaded_row()][loaded_channel()], of_row);
      store_vector(&columns[loaded_row()][loaded_channel()], of_column);
      sync_block();
      for (int channel = 0; channel < kChunk && first + channel < width; channel += kVectorSize) {
        const FloatVector b = load_vector(&columns[own_column()][channel]);
        PLAIT_UNROLL
        for (int r = 0; r < kOwnRows; ++r) {
          const FloatVector a = load_vector(&rows[row_of(r)][channel]);
          float sum = 0;
          PLAIT_UNROLL
          for (int i = 0; i < kVectorSize; ++i) sum += a[i] * b[i];
          products[r] += sum;
        }
      }
    }
    return products;
  }

  /// Multiplies the sums by `factors`, and adds the columns' operands with `weights`. A weight of 0 adds nothing, even
  /// of NaN, unless it is -0, which stands for a weight that is too small for a float.
  PLAIT_DEVICE void add_weighted(Sums& sums, const ByOwnRow& factors, const OperandRow& column, int width) {
    for (int first = 0; first < width; first += kChunk) {
      const FloatVector of_column = column.load(first + loaded_channel());
      sync_block();
      store_vector(&columns[loaded_row()][loaded_channel()], of_column);
      sync_block();
      std::array<ByOwnRow, 2> terms{};
      PLAIT_UNROLL_SOME
      for (int source = 0; source < kSide; ++source) {
        const Quad own = load_quad(&weights[source][row_of(0)]);
        const auto pair = load_words(&columns[source][2 * own_column()]);
        PLAIT_UNROLL
        for (int r = 0; r < kOwnRows; ++r) {
          if (own[r] == 0) continue;
          terms[0][r] += float_of(own[r]) * float_of(pair[0]);
          terms[1][r] += float_of(own[r]) * float_of(pair[1]);
        }
      }
      PLAIT_UNROLL
      for (int i = 0; i < 2 * kOwnRows; ++i) {
        float& sum = sums[first / kChunk][i % 2][i / 2];
        sum = factors[i / 2] * sum + terms[i % 2][i / 2];
      }
    }
    sync_block();
  }

  static PLAIT_DEVICE void clear(Sums& sums, int width) {
    for (int first = 0; first < width; first += kChunk) sums[first / kChunk] = {};
  }

  /// Calls `use(channel, sum)` for this lane's share of its `r`th row.
  template <class Use>
  static PLAIT_DEVICE void for_sums(const Sums& sums, int r, int width, const Use& use) {
    for (int i = 0; i / 2 * kChunk < width; ++i) {
      const int channel = i / 2 * kChunk + 2 * own_column() + i % 2;
      if (channel < width) use(channel, sums[i / 2][i % 2][r]);
    }
  }

  alignas(sizeof(Quad)) Chunk rows;
  alignas(sizeof(Quad)) Chunk columns;
  alignas(sizeof(Quad)) std::array<std::array<float, kSide + 4>, kSide> weights;  // [column][row]
};

}  // namespace plait::cuda
