#pragma once

// A matmul by cuBLASLt, which needs two more kernels: one before it to round the inputs, and one for the epilogue.

#include "plait/backend/cuda/kernels/matmul/epilogue.h"

namespace plait::cuda {

/// sums [M, N] = x [M, K]·w [K, N], in w's type. It may use the first two areas of scratch memory.
void multiply(const TensorView& x, const TensorView& w, const TensorView& sums, int variant = 0);

/// Applies the epilogue to sums, as `UnfinishedSums` takes them. The `second` are those of `up`, if it is gated.
void finish(const TensorView& first, const TensorView& second, const Epilogue& epilogue);

}  // namespace plait::cuda
