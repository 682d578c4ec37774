// Chooses among the streaming kernel, the tiled kernel for groups, and cuBLASLt.

#include "plait/backend/cuda/blas.h"
#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/matmul/library_matmul.h"
#include "plait/backend/cuda/kernels/matmul/quantized_packing.h"
#include "plait/backend/cuda/kernels/matmul/streaming_matmul.h"
#include "plait/backend/cuda/kernels/matmul/unfinished_sums.h"
#include "plait/backend/cuda/kernels/moe/grouped_matmul.h"

namespace plait::cuda {
namespace {

/// Reading a matrix of this size takes about as long as cuBLASLt's two extra kernels.
constexpr int64_t kSmallMatrixBytes = 16 * kMiB;
/// Widening a quantised matrix for cuBLASLt takes about as long as streaming it for this many rows.
constexpr int64_t kMostQuantizedRows = 4 * kBandRows;

bool streams(const MatmulArgs& args) {
  const int64_t rows = args.x.shape[0];
  if (!is_float(args.weights.format) && rows <= kMostQuantizedRows) return true;
  // Tuning measures one row and many rows, and neither predicts the best choice for one band.
  if (kTileRows < rows && rows <= kBandRows) return packed_bytes(args.weights) <= kSmallMatrixBytes;
  return args.variant > 0 ? args.variant < kFirstBlasVariant : rows <= kTileRows;
}

void multiply_groups(const MatmulArgs& args) {
  const bool has_16_bits = args.weights.format == kBf16Weights || args.weights.format == kF16Weights;
  if (has_16_bits && args.x.shape[0] > kTileRows * std::ssize(args.groups)) return grouped_matmul(args);
  static_cast<void>(streaming_matmul(args));  // It never divides the inputs of groups.
}

/// Launches the product. Returns the sums if they still need the epilogue: the gate's, and then any of up's.
TensorView start_product(const MatmulArgs& args) {
  if (streams(args)) return streaming_matmul(args);
  const bool is_plain = is_float(args.weights.format);
  const TensorView w = (is_plain ? rows_of(args.weights) : widened_rows(args.weights)).transposed();
  const bool is_final = Epilogue::of(args).changes_nothing() && has_aligned_rows(args.out);
  const TensorView sums =
      is_final ? args.out : scratch_matrix(ScratchArea::third, DType::f32, args.x.shape[0], w.width());
  multiply(is_plain ? args.x : inputs_for(args.weights, args.x), w, sums, args.variant);
  return is_final ? TensorView() : sums;
}

std::pair<TensorView, TensorView> gate_and_up(const TensorView& sums, int64_t outputs) {
  return {sums.slice(sums.rank - 1, 0, outputs), sums.slice(sums.rank - 1, sums.width() - outputs, outputs)};
}

}  // namespace

void matmul(const MatmulArgs& args) {
  if (!args.groups.empty()) return multiply_groups(args);
  const TensorView sums = start_product(args);
  if (!sums) return;
  const auto [first, second] = gate_and_up(sums, args.weights.outputs);
  finish(first, second, Epilogue::of(args));
}

void matmul_and_norm(const MatmulArgs& args, const NormArgs& then) {
  const TensorView sums = start_product(args);
  if (!sums) return norm(then);
  const auto [first, second] = gate_and_up(sums, args.weights.outputs);
  finish_and_norm({first, second, Epilogue::of(args)}, then);
}

}  // namespace plait::cuda
