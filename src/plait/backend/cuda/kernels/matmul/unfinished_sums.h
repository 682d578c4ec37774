#pragma once

#include "plait/backend/cuda/kernels/matmul/epilogue.h"
#include "plait/backend/cuda/kernels/vector_view.h"

namespace plait::cuda {

/// A matmul's sums in memory, and the epilogue that they still need.
struct UnfinishedSums {
  UnfinishedSums() = default;
  /// The sums are [rows, outputs], or [parts, rows, outputs] if they are in parts that are yet to be added.
  UnfinishedSums(const TensorView& first, const TensorView& second, const Epilogue& epilogue)
      : sums(first.rank == 3 ? first : first.with_axis(0)),
        up_sums(second.rank == 3 ? second : second.with_axis(0)),
        bias(epilogue.bias, 2, sums.width),
        up_bias(epilogue.up_bias, 2, sums.width),
        residual(epilogue.residual, 2, sums.width),
        parts(first.rank == 3 ? first.shape[0] : 1),
        epilogue(epilogue) {}

  PLAIT_DEVICE FloatVector finished(int64_t row, int64_t first) const {
    const auto total = [&](const VectorView& terms, const VectorView& own_bias) {
      const FloatVector offset = own_bias ? own_bias.load(first, epilogue.has_row_biases ? row : 0) : FloatVector{};
      FloatVector sum = terms.load(first, 0, row);
      for (int64_t part = 1; part < parts; ++part) sum = map_vectors(Plus(), sum, terms.load(first, part, row));
      return map_vectors(Plus(), sum, offset);
    };
    const FloatVector skipped = residual ? residual.load(first, row) : FloatVector{};
    return map_vectors([&](float sum, float up_sum, float skip) { return epilogue.activated(sum, up_sum) + skip; },
                       total(sums, bias), epilogue.gated ? total(up_sums, up_bias) : FloatVector{}, skipped);
  }

  VectorView sums;
  VectorView up_sums;
  VectorView bias;
  VectorView up_bias;
  VectorView residual;
  int64_t parts = 1;
  Epilogue epilogue;
};

/// Applies the epilogue, and then the norm to its result, in one kernel.
void finish_and_norm(const UnfinishedSums& pending, const NormArgs& args);

}  // namespace plait::cuda
