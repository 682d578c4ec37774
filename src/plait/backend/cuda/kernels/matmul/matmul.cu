// Chooses between the streaming kernel and cuBLASLt. cuBLASLt needs two more kernels: one before it to round the
// inputs, and one after it for the epilogue.

#include "plait/backend/cuda/blas.h"
#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/matmul/library_matmul.h"
#include "plait/backend/cuda/kernels/matmul/streaming_matmul.h"

namespace plait::cuda {
namespace {

/// Reading a matrix of this size takes about as long as cuBLASLt's two extra kernels.
constexpr int64_t kSmallMatrixBytes = 16 * kMiB;

bool streams(const MatmulArgs& args) {
  if (!args.groups.empty()) return true;
  const int64_t tiles = ceil_div(args.x.shape[0], kTileRows);
  // Tuning measures one row and many rows, and neither predicts the best choice for two tiles.
  if (tiles == 2) return packed_bytes(args.weights) <= kSmallMatrixBytes;
  return args.variant > 0 ? args.variant < kFirstBlasVariant : tiles <= 1;
}

/// The sums before the epilogue. If gated, the up matrix's sums follow the gate's.
TensorView sums_of(const MatmulArgs& args) {
  const TensorView w = rows_of(args.weights).transposed();
  const TensorView sums = scratch_matrix(ScratchArea::third, DType::f32, args.x.shape[0], w.width());
  multiply(args.x, w, sums, args.variant);
  return sums;
}

}  // namespace

void matmul(const MatmulArgs& args) {
  if (streams(args)) return streaming_matmul(args);
  const Epilogue epilogue = Epilogue::of(args);
  if (epilogue.changes_nothing() && has_aligned_rows(args.out))
    return multiply(args.x, rows_of(args.weights).transposed(), args.out, args.variant);
  const TensorView sums = sums_of(args);
  const int64_t outputs = args.weights.outputs;
  finish(sums.slice(1, 0, outputs), sums.slice(1, sums.width() - outputs, outputs), epilogue);
}

void matmul_and_norm(const MatmulArgs& args, const NormArgs& then) {
  if (!streams(args) && !args.weights.gated) return finish_and_norm(sums_of(args), Epilogue::of(args), then);
  matmul(args);
  norm(then);
}

}  // namespace plait::cuda
