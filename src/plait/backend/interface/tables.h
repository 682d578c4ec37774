#pragma once

#include "plait/backend/interface/kernel.h"
#include "plait/backend/operands.h"
#include "plait/backend/table_operands.h"

namespace plait {

/// For each query, the items with the highest query·item + bias, best first. Of equal scores, the lower number wins. A
/// place that no item fills has the score -inf and the number -1.
struct TopProductsArgs {
  TensorView queries;             // [queries, inputs], f32.
  PackedMatrix items;             // In f32.
  std::span<const float> biases;  // For each item. With -inf, no query gets it.
  int64_t first_item = 0;         // The number of the matrix's first item.
  /// Each query's range of `excluded` has the numbers of the items that it must not get, ascending.
  std::span<const int64_t> excluded;
  std::span<const int64_t> excluded_offsets;
  TensorView scores;   // [queries, top], f32.
  TensorView numbers;  // The same, int64.
};

/// The work on the rows of embedding tables, which runs on the calling thread.
struct TableRoutines {
  /// Returns whether every sum is finite.
  Kernel<bool(const SumBagsArgs&)> sum_bags{"sum_bags", Device::cpu};
  /// Returns NaN unless every value is finite.
  Kernel<float(std::span<const float>)> largest_magnitude{"largest_magnitude", Device::cpu};
  Kernel<void(const CopyRowsArgs&)> copy_rows{"copy_rows", Device::cpu};
  Kernel<void(const DrawRowsArgs&)> draw_rows{"draw_rows", Device::cpu};
  Kernel<void(const UpdateRowsArgs&)> update_rows{"update_rows", Device::cpu};
  /// Unlike the others, this uses the thread team.
  Kernel<void(const TopProductsArgs&)> top_products{"top_products", Device::cpu};
};

}  // namespace plait
