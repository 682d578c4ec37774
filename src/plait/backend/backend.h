#pragma once

#include <cstdint>
#include <string_view>

#include "plait/backend/operands.h"
#include "plait/backend/reduction.h"
#include "plait/backend/strided_operands.h"
#include "plait/backend/table_operands.h"
#include "plait/backend/token_operands.h"
#include "plait/core/buffer.h"
#include "plait/core/function_ref.h"

namespace plait {

/// All that the floors above know of a device. Kernels trust their arguments: callers check them.
struct Backend {
  std::string_view name;
  Device device;

  Buffer (*allocate)(int64_t bytes);
  int64_t (*available_memory)();
  /// Copies within the device or between it and the host, after the kernels launched so far.
  void (*copy)(void* destination, const void* source, int64_t bytes);
  /// Calls `body`, whose kernels and copies run on `stream`.
  void (*run)(const Stream& stream, FunctionRef<void()> body);

  int64_t (*packed_bytes)(const PackedMatrix&);
  int matmul_variants;
  int64_t page_tokens;
  int64_t (*page_bytes)(const KvPages&);

  void (*pack)(const PackArgs&);
  /// Copies a host tensor [rows, width] of any float type to an f32 one on the device.
  void (*widen)(const TensorView& source, const TensorView& out);
  void (*matmul)(const MatmulArgs&);
  void (*embed)(const EmbedArgs&);
  void (*gather)(const GatherArgs&);
  void (*norm)(const NormArgs&);
  void (*rope_table)(const RopeTableArgs&);
  void (*clamp)(const TensorView& x, float limit);
  void (*store_kv)(const StoreKvArgs&);
  void (*attention)(const AttentionArgs&);
  void (*route)(const RouteArgs&);
  void (*select)(const SelectArgs&);

  // On tensors of any type and strides, which callers have broadcast:
  void (*fill)(const TensorView& out, float value);
  void (*quantize)(const ops::Quantize&);
  void (*strided_attention)(const StridedAttentionArgs&);
  void (*strided_attention_backward)(const StridedAttentionArgs&, const ops::AttentionGradients&);
  void (*merge_attention)(const ops::MergeAttention&);
  /// Its `chunks` must be set.
  void (*rope)(const ops::Rope&);
  void (*rope_backward)(const ops::Rope&, const ops::RopeGradients&);
  void (*products)(std::span<const Product>);
  void (*activation_backward)(const ActivationBackwardArgs&);
  void (*sum_groups)(const TensorView& x, std::span<const Interval> groups, const TensorView& out);
  void (*moe_permute)(const ops::MoePermute&);
  void (*moe_unpermute)(const ops::MoeUnpermute&);
  void (*moe_unpermute_backward)(const ops::MoeUnpermute&, const ops::MoeUnpermuteGradients&);
  void (*expert_ends)(const TensorView& sorted_ids, const TensorView& ends);
  bool (*sinkhorn)(const ops::Sinkhorn&);
  void (*sinkhorn_backward)(const ops::Sinkhorn&, const TensorView& dout, const TensorView& dcost);

  void (*sum_rows)(const SumRowsArgs&);

  // These run on the calling thread.
  void (*quantise_token)(const QuantiseTokenArgs&);
  void (*combine)(const CombineArgs&);
  /// Whether all that it wrote is finite.
  bool (*sum_bags)(const SumBagsArgs&);
  /// NaN unless all are finite.
  float (*largest_magnitude)(std::span<const float>);
  void (*copy_rows)(const CopyRowsArgs&);
  void (*draw_rows)(const DrawRowsArgs&);
  void (*update_rows)(const UpdateRowsArgs&);

  /// The device's measured limits, in bytes a second and in operations a second on weights of one type.
  double (*measure_read_bandwidth)();
  double (*measure_peak_rate)(DType);
};

/// The back end for a device such as "cpu".
const Backend& find_backend(std::string_view device);

}  // namespace plait
