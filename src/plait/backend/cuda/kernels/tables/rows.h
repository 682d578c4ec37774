#pragma once

// What the tables' kernels share: loops over ids and rows, the probing of hash tables, and the sum of a bag.

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/tables/kernels.h"
#include "plait/core/mixing.h"

namespace plait::cuda {

/// `kTeam` neighbouring threads share each item.
template <int kTeam, class Body>
struct TableItemsKernel {
  static constexpr int kThreads = 128;

  PLAIT_DEVICE void operator()() const {
    const int64_t item = (int64_t{block_index()} * kThreads + thread_index()) / kTeam;
    if (item < count) body(item);
  }

  int64_t count;
  Body body;
};

template <int kTeam, class Body>
void launch_table_items(int64_t count, const Body& body) {
  using Kernel = TableItemsKernel<kTeam, Body>;
  launch(ceil_div(count * kTeam, Kernel::kThreads), Kernel{count, body});
}

/// One thread calls `body(i)`.
template <class Body>
void for_ids(int64_t count, const Body& body) {
  launch_table_items<1>(count, body);
}

/// All lanes of a warp call `body(i)`.
template <class Body>
void for_table_rows(int64_t count, const Body& body) {
  launch_table_items<kWarp>(count, body);
}

template <class Float>
PLAIT_DEVICE Float* table_row(const RowMatrix<Float>& matrix, int64_t row) {
  return matrix.data + row * matrix.stride;
}

PLAIT_DEVICE int first_row_column() { return thread_index() % kWarp; }

/// A warp copies a row.
PLAIT_DEVICE void copy_table_row(const float* from, int64_t width, float* to) {
  for (int64_t column = first_row_column(); column < width; column += kWarp) to[column] = from[column];
}

/// The cells of a hash table in which an id may be, in turn.
class CellProbe {
 public:
  PLAIT_DEVICE CellProbe(uint32_t* cells, int64_t count, uint64_t hash) : cells_(cells), mask_(count - 1), at_(hash) {}

  PLAIT_DEVICE uint32_t* next() { return cells_ + (at_++ & mask_); }

 private:
  uint32_t* cells_;
  uint64_t mask_;
  uint64_t at_;
};

PLAIT_DEVICE uint64_t hash_of_id(int64_t id, uint64_t salt) { return plait::mix(id ^ salt); }

/// A warp sums this many columns at once, each lane two of them.
constexpr int kBagColumns = 2 * kWarp;
using BagColumns = std::array<float, 2>;

/// Rows to add up. Without `members`, term j is row j.
struct BagTerms {
  /// The sum of terms [begin, end), in that order, at `column` and a warp further on.
  PLAIT_DEVICE BagColumns sum(uint32_t begin, uint32_t end, int64_t column) const {
    constexpr int kTogether = 8;  // So many rows are loaded before the first is needed.
    BagColumns sums{};
    PLAIT_NO_UNROLL
    for (uint32_t first = begin; first < end; first += kTogether) {
      std::array<uint32_t, kTogether> row{};
      std::array<float, kTogether> weight{};
      std::array<BagColumns, kTogether> terms{};
      PLAIT_UNROLL
      for (int j = 0; j < kTogether; ++j) {
        if (first + j >= end) continue;
        row[j] = members != nullptr ? members[first + j] : first + j;
        weight[j] = weights != nullptr ? weights[first + j] : 1;
      }
      PLAIT_UNROLL
      for (int j = 0; j < kTogether; ++j) {
        if (first + j < end && column < width) terms[j][0] = table_row(rows, row[j])[column];
        if (first + j < end && column + kWarp < width) terms[j][1] = table_row(rows, row[j])[column + kWarp];
      }
      PLAIT_UNROLL
      for (int j = 0; j < kTogether; ++j) sums = {sums[0] + terms[j][0] * weight[j], sums[1] + terms[j][1] * weight[j]};
    }
    return sums;
  }

  /// A warp calls `take(column, sum)` for each column.
  template <class Take>
  PLAIT_DEVICE void for_sums(uint32_t begin, uint32_t end, const Take& take) const {
    PLAIT_NO_UNROLL
    for (int64_t column = first_row_column(); column < width; column += kBagColumns) {
      const BagColumns sums = sum(begin, end, column);
      take(column, sums[0]);
      if (column + kWarp < width) take(column + kWarp, sums[1]);
    }
  }

  RowMatrix<const float> rows;
  int64_t width = 0;
  const uint32_t* members = nullptr;
  const float* weights = nullptr;
};

}  // namespace plait::cuda
