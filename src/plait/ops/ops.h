#pragma once

// Plait's fused operators. Each checks all its arguments, and throws InvalidArgument before it writes anything. Results
// do not depend on the number of threads.
//
// Given tensors on a GPU, they queue their work on `stream.cuda`. What a GPU's kernels lack, such as quantised
// operands, is refused by name.

#include <span>

#include "plait/backend/operators/attention.h"
#include "plait/backend/operators/hstu.h"
#include "plait/backend/operators/jagged.h"
#include "plait/backend/operators/matmul.h"
#include "plait/backend/operators/rope.h"
#include "plait/backend/operators/routing.h"
#include "plait/core/error.h"
#include "plait/core/export.h"

namespace plait::ops {

PLAIT_API void attention(const Attention& call, Stream stream = {});
/// Attention that must have a block table.
PLAIT_API void paged_attention(const Attention& call, Stream stream = {});
PLAIT_API void attention_backward(const Attention& call, const AttentionGradients& gradients, Stream stream = {});
PLAIT_API void merge_attention(const MergeAttention& call, Stream stream = {});

PLAIT_API void hstu_attention(const HstuAttention& call, Stream stream = {});
PLAIT_API void hstu_attention_backward(const HstuAttention& call, const HstuGradients& gradients, Stream stream = {});

/// out[..., i] is the sum of x[..., :i], for integers [N] or [B, N]. A sum that overflows throws.
PLAIT_API void asynchronous_complete_cumsum(const TensorView& x, const TensorView& out, Stream stream = {});
/// Each of these two is the other's gradient.
PLAIT_API void jagged_to_padded_dense(const Jagged& call, Stream stream = {});
PLAIT_API void dense_to_jagged(const Jagged& call, Stream stream = {});
// NOLINTNEXTLINE(readability-identifier-naming): FBGEMM's name.
PLAIT_API void permute_2D_sparse_data(const PermuteSparse& call, Stream stream = {});

PLAIT_API void rope(const Rope& call, Stream stream = {});
/// Several at once, such as queries and keys.
PLAIT_API void rope(std::span<const Rope> calls, Stream stream = {});
PLAIT_API void rope_backward(const Rope& call, const RopeGradients& gradients, Stream stream = {});

PLAIT_API void grouped_matmul(const GroupedMatmul& call, Stream stream = {});
/// Several at once, which share the threads: the way to multiply lists of matrices.
PLAIT_API void grouped_matmul(std::span<const GroupedMatmul> calls, Stream stream = {});
PLAIT_API void grouped_matmul_backward(const GroupedMatmul& call, const GroupedMatmulGradients& gradients,
                                       Stream stream = {});
/// out [G, N] holds the column sums of each group of dy [M, N], or without groups, of dy [G, C, N] over C.
PLAIT_API void grouped_bias_grad(const TensorView& dy, const Groups& groups, const TensorView& out, Stream stream = {});
PLAIT_API void ffn(const Ffn& call, Stream stream = {});
PLAIT_API void ffn_backward(const Ffn& call, const FfnGradients& gradients, Stream stream = {});

PLAIT_API void moe_permute(const MoePermute& call, Stream stream = {});
/// dx[t] = Σₖ drows[row_of[t, k]], for drows [R, H].
PLAIT_API void moe_permute_backward(const TensorView& drows, const TensorView& row_of, const TensorView& dx,
                                    Stream stream = {});
PLAIT_API void moe_unpermute(const MoeUnpermute& call, Stream stream = {});
PLAIT_API void moe_unpermute_backward(const MoeUnpermute& call, const MoeUnpermuteGradients& gradients,
                                      Stream stream = {});
/// ends[e] is the number of ids up to e.
PLAIT_API void expert_ends(const TensorView& sorted_ids, const TensorView& ends, Stream stream = {});
/// Returns whether it converged.
PLAIT_API bool sinkhorn(const Sinkhorn& call, Stream stream = {});
PLAIT_API void sinkhorn_backward(const Sinkhorn& call, const TensorView& dout, const TensorView& dcost,
                                 Stream stream = {});

PLAIT_API void quantize(const Quantize& call, Stream stream = {});

}  // namespace plait::ops
