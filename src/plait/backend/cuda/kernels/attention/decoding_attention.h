#pragma once

#include "plait/backend/cuda/kernels/attention/attention.h"

namespace plait::cuda {

/// The decoding kernel reads the keys once for this many pairs of a query and a head.
constexpr int kDecodingRows = 16;

/// For the engine's pages, in 16 bits, with heads of whole vectors.
void decoding_attention(const AttentionProblem& problem);
/// How many blocks it launches for each split of the keys.
int64_t decoding_blocks(const AttentionProblem& problem);

}  // namespace plait::cuda
