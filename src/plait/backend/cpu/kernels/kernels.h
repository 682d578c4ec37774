#pragma once

// This instruction set's kernels, and their places in the back end's tables. The operands' headers say what each
// computes.

#include "plait/backend/backend.h"

// A path that only adds byte products to another, its base, runs the base's builds of these. Any other is its own base.
namespace plait::cpu::PLAIT_BASE_ISA {

// copy.cpp
void copy(void* destination, const void* source, int64_t bytes);
void copy_non_temporal(std::span<std::byte> to, const std::byte* from);
void widen(const TensorView& source, const TensorView& out);
void gather(const GatherArgs& args);

// norm.cpp
void norm(const NormArgs& args);

// elementwise.cpp
void fill(const TensorView& out, float value);
void clamp(const TensorView& x, float limit);
void softcap(const TensorView& x, float cap);
void gate(const GateArgs& args);
void clamped_swiglu(const ClampedSwigluArgs& args);
void quantize(const ops::Quantize& call);
void activation_backward(const ActivationBackwardArgs& args);

// rope.cpp
void rope_table(const RopeTableArgs& args);
void rope(const ops::Rope& call);
void rope_backward(const ops::Rope& call, const ops::RopeGradients& gradients);

// attention/kv_pages.cpp
int64_t page_bytes(const KvPages& pages);
void copy_pages(std::byte* pages, int64_t stride, std::span<const PageCopy> copies);
void store_kv(const StoreKvArgs& args);

// attention/cached_attention.cpp
void attention(const AttentionArgs& args);

// recurrent/
void short_convolution(const ShortConvolutionArgs& args);
void delta_rule(const DeltaRuleArgs& args);

// attention/strided_attention.cpp
void strided_attention(const StridedAttentionArgs& args);
void merge_attention(const ops::MergeAttention& call);

// attention/attention_backward.cpp
void strided_attention_backward(const StridedAttentionArgs& args, const ops::AttentionGradients& gradients);

// matmul/strided_matmul.cpp
void products(std::span<const Product> all);

// moe/router.cpp
void route_by_rules(const RouteArgs& args, const RouteRules& rules);

// moe/routing.cpp
void moe_permute(const ops::MoePermute& call);
void moe_unpermute(const ops::MoeUnpermute& call);
void moe_unpermute_backward(const ops::MoeUnpermute& call, const ops::MoeUnpermuteGradients& gradients);
void sum_rows(const SumRowsArgs& args);
void sum_groups(const TensorView& x, std::span<const Interval> groups, const TensorView& out);
void expert_ends(const TensorView& sorted_ids, const TensorView& ends);

// moe/sinkhorn.cpp
bool sinkhorn(const ops::Sinkhorn& call);
void sinkhorn_backward(const ops::Sinkhorn& call, const TensorView& dout, const TensorView& dcost);

// sampling/select_tokens.cpp
void select(const SelectArgs& args);

// moe/mxfp8.cpp
void quantize_token(const QuantizeTokenArgs& args);

// reduce.cpp
void combine(const CombineArgs& args);

// tables/embeddings.cpp
bool sum_bags(const SumBagsArgs& args);
float largest_magnitude(std::span<const float> values);
void copy_rows(const CopyRowsArgs& args);
void draw_rows(const DrawRowsArgs& args);
void update_rows(const UpdateRowsArgs& args);

// tables/top_products.cpp
void top_products(const TopProductsArgs& args);

// tables/cumsum.cpp
bool running_sums(const TensorView& x, const TensorView& out);

// tables/jagged.cpp
void jagged_to_dense(const ops::Jagged& call);
void dense_to_jagged(const ops::Jagged& call);
void copy_many(std::span<const ByteCopy> copies);

}  // namespace plait::cpu::PLAIT_BASE_ISA

namespace plait::cpu::PLAIT_ISA {

using namespace PLAIT_BASE_ISA;  // NOLINT(google-build-using-namespace)

// matmul/packing.cpp
int64_t packed_bytes(const PackedMatrix& matrix);
void pack(const PackArgs& args);
void embed(const EmbedArgs& args);

// matmul/integer_packing.cpp
void pack_quantized(const PackQuantizedArgs& args);

// matmul/packed_matmul.cpp
void matmul(const MatmulArgs& args);

// matmul/low_rank.cpp
void low_rank(const LowRankArgs& args);

// machine_limits.cpp
double measure_read_bandwidth();
double measure_peak_rate(DType dtype);

constexpr void provide_generate(GenerateKernels& table) {
  table.packed_bytes = packed_bytes;
  table.pack = pack;
  table.pack_quantized = pack_quantized;
  table.matmul = matmul;
  table.matmul_and_norm = [](const MatmulArgs& first, const NormArgs& second) {
    matmul(first);
    norm(second);
  };
  table.low_rank = low_rank;
  table.embed = embed;
  table.widen = PLAIT_BASE_ISA::widen;  // The vector layer has one of its own.
  table.gather = gather;
  table.norm = norm;
  table.rope_table = rope_table;
  table.clamp = clamp;
  table.softcap = softcap;
  table.gate = gate;
  table.clamped_swiglu = clamped_swiglu;
  table.route = [](const RouteArgs& args) { route_by_rules(args, {}); };
  table.route_by_rules = route_by_rules;
  table.page_bytes = page_bytes;
  table.store_kv = store_kv;
  table.rope_and_store_kv = [](const ops::Rope& first, const StoreKvArgs& second) {
    rope(first);
    store_kv(second);
  };
  table.copy_pages = copy_pages;
  table.attention = attention;
  table.short_convolution = short_convolution;
  table.delta_rule = delta_rule;
  table.select = select;
}

constexpr void provide_ops(OpsKernels& table) {
  table.fill = fill;
  table.quantize = quantize;
  table.strided_attention = strided_attention;
  table.strided_attention_backward = strided_attention_backward;
  table.merge_attention = merge_attention;
  table.rope = rope;
  table.rope_backward = rope_backward;
  table.products = products;
  table.activation_backward = activation_backward;
  table.sum_groups = sum_groups;
  table.moe_permute = moe_permute;
  table.moe_unpermute = moe_unpermute;
  table.moe_unpermute_backward = moe_unpermute_backward;
  table.expert_ends = expert_ends;
  table.sinkhorn = sinkhorn;
  table.sinkhorn_backward = sinkhorn_backward;
  table.running_sums = running_sums;
  table.jagged_to_dense = jagged_to_dense;
  table.dense_to_jagged = dense_to_jagged;
  table.copy_many = copy_many;
}

constexpr void provide_host_routines(HostBackend& table) {
  table.combine = combine;
  table.copy_non_temporal = copy_non_temporal;
  table.quantize_token = quantize_token;
  table.sum_rows = sum_rows;
  table.sum_bags = sum_bags;
  table.largest_magnitude = largest_magnitude;
  table.copy_rows = copy_rows;
  table.draw_rows = draw_rows;
  table.update_rows = update_rows;
  table.top_products = top_products;
}

}  // namespace plait::cpu::PLAIT_ISA
