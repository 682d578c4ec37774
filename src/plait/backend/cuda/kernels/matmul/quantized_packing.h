#pragma once

#include "plait/backend/cuda/kernels/matmul/quantized_layout.h"

namespace plait::cuda {

/// One output's part of a record, with each number unpacked. The blocks are those of the layout's storage.
struct UnpackedChunk {
  std::array<uint8_t, kChunkInputs> elements;
  std::array<float, kChunkInputs / WeightFormat::kSmallestBlock> scales;
  std::array<float, kChunkInputs / WeightFormat::kSmallestBlock> shifts;
  float super_scale;
  float super_minimum;
};

/// Writes the records of some outputs. `chunks` is on the GPU: [the gate and up, or one][outputs][chunks].
void write_records(const PackedMatrix& matrix, Interval outputs, const UnpackedChunk* chunks);

/// As `pack`, for a quantised format. The weights are on the GPU.
void quantize_and_pack(const PackArgs& args);

void embed_quantized(const EmbedArgs& args);

/// Copies the matrix to scratch memory in bf16, shaped as `rows_of`. The inputs stay in its order, and lack its gains.
TensorView widened_rows(const PackedMatrix& matrix);
/// Copies `x` to scratch memory in bf16, in the matrix's order and times its gains.
TensorView inputs_for(const PackedMatrix& matrix, const TensorView& x);

}  // namespace plait::cuda
