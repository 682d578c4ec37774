#pragma once

// The kernels that every model needs, or that other kernels call. The operands' headers say what each computes.

#include "plait/backend/backend.h"
#include "plait/backend/cuda/queue.h"

namespace plait::cuda {

constexpr int64_t kPageTokens = 32;

/// Matmul's variant 0 chooses by the shape, and variant 1 streams whatever the shape. The rest are cuBLASLt's.
constexpr int kFirstBlasVariant = 2;

int64_t packed_bytes(const PackedMatrix& matrix);
/// Views a float matrix as [outputs, inputs], or if gated, [2·outputs, inputs] with the gate first. Zeros follow each
/// row up to its stride.
TensorView rows_of(const PackedMatrix& matrix);
void pack(const PackArgs& args);
void pack_quantized(const PackQuantizedArgs& args);
void widen(const TensorView& source, const TensorView& out);
void embed(const EmbedArgs& args);

/// A matrix in scratch memory, with aligned rows.
TensorView scratch_matrix(ScratchArea area, DType dtype, int64_t rows, int64_t width);
/// Copies between any float types and strides.
void convert(const TensorView& x, const TensorView& out);
void fill(const TensorView& out, float value);
void clamp(const TensorView& x, float limit);
void softcap(const TensorView& x, float cap);
void gate(const GateArgs& args);
void gather(const GatherArgs& args);

void matmul(const MatmulArgs& args);
void matmul_and_norm(const MatmulArgs& args, const NormArgs& then);
void norm(const NormArgs& args);

int64_t page_bytes(const KvPages& pages);
/// One layer's keys, or its values, as [any page, slot, head, channel].
TensorView pool_of(const KvPages& pages, bool values);
void store_kv(const StoreKvArgs& args);
void rope_and_store_kv(const ops::Rope& call, const StoreKvArgs& args);
void copy_pages(std::byte* pages, int64_t stride, std::span<const PageCopy> copies);
void attention(const AttentionArgs& args);

constexpr void provide_dense_layers(Backend& table) {
  table.packed_bytes = packed_bytes;
  table.pack = pack;
  table.pack_quantized = pack_quantized;
  table.matmul = matmul;
  table.matmul_and_norm = matmul_and_norm;
  table.embed = embed;
  table.widen = widen;
  table.gather = gather;
  table.norm = norm;
  table.fill = fill;
  table.clamp = clamp;
  table.softcap = softcap;
  table.gate = gate;
  table.page_bytes = page_bytes;
  table.store_kv = store_kv;
  table.rope_and_store_kv = rope_and_store_kv;
  table.copy_pages = copy_pages;
  table.attention = attention;
}

}  // namespace plait::cuda
