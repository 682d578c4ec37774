#pragma once

#include "plait/backend/cuda/kernels/matmul/tiles.h"

namespace plait::cuda {

/// The streaming kernel reads the weights once for this many rows.
constexpr int kBandRows = 4 * kTileRows;

/// A matmul for few rows, or for groups of few, whose sizes are known only on the GPU. If it has to divide the inputs
/// among blocks, it leaves the epilogue to the caller, and returns the sums of each part, in scratch memory:
/// [parts, rows, the gate's outputs and then any of up's].
[[nodiscard]] TensorView streaming_matmul(const MatmulArgs& args);

}  // namespace plait::cuda
