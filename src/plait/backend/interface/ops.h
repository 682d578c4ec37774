#pragma once

#include "plait/backend/interface/kernel.h"
#include "plait/backend/strided_operands.h"

namespace plait {

/// The kernels of the public operators. They take tensors of any strides, which the caller has broadcast.
struct OpsKernels {
  Device device;

  /// The optional parts of calls that the kernels cover.
  bool has_quantized_operands = false;
  bool has_dropout = false;
  bool has_shared_prefix = false;

  Kernel<void(const TensorView& out, float value)> fill{"fill", device};
  Kernel<void(const ops::Quantize&)> quantize{"quantize", device};

  Kernel<void(const StridedAttentionArgs&)> strided_attention{"strided_attention", device};
  Kernel<void(const StridedAttentionArgs&, const ops::AttentionGradients&)> strided_attention_backward{
      "strided_attention_backward", device};
  Kernel<void(const ops::MergeAttention&)> merge_attention{"merge_attention", device};
  /// The call's `chunks` must be set.
  Kernel<void(const ops::Rope&)> rope{"rope", device};
  Kernel<void(const ops::Rope&, const ops::RopeGradients&)> rope_backward{"rope_backward", device};

  Kernel<void(std::span<const Product>)> products{"products", device};
  /// Optional. Zeroes any rows past the groups. Returns false, and does nothing, if `products` suits the call better.
  Kernel<bool(const GroupedProduct&)> grouped_product{"grouped_product", device};
  Kernel<void(const ActivationBackwardArgs&)> activation_backward{"activation_backward", device};
  Kernel<void(const TensorView& x, std::span<const Interval> groups, const TensorView& out)> sum_groups{"sum_groups",
                                                                                                        device};

  Kernel<void(const ops::MoePermute&)> moe_permute{"moe_permute", device};
  Kernel<void(const ops::MoeUnpermute&)> moe_unpermute{"moe_unpermute", device};
  Kernel<void(const ops::MoeUnpermute&, const ops::MoeUnpermuteGradients&)> moe_unpermute_backward{
      "moe_unpermute_backward", device};
  Kernel<void(const TensorView& sorted_ids, const TensorView& ends)> expert_ends{"expert_ends", device};
  /// Returns whether it converged.
  Kernel<bool(const ops::Sinkhorn&)> sinkhorn{"sinkhorn", device};
  Kernel<void(const ops::Sinkhorn&, const TensorView& dout, const TensorView& dcost)> sinkhorn_backward{
      "sinkhorn_backward", device};

  /// Writes the prefix sums of integers [rows, n] to [rows, n + 1], starting with 0. Returns false if a sum overflows.
  Kernel<bool(const TensorView& x, const TensorView& out)> running_sums{"running_sums", device};
  /// In these two, the offsets and the padding are in host memory.
  Kernel<void(const ops::Jagged&)> jagged_to_dense{"jagged_to_dense", device};
  Kernel<void(const ops::Jagged&)> dense_to_jagged{"dense_to_jagged", device};
  /// The list is in host memory. No copy writes what another reads or writes.
  Kernel<void(std::span<const ByteCopy>)> copy_many{"copy_many", device};
};

}  // namespace plait
