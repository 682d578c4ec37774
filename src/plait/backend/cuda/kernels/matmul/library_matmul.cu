#include "plait/backend/cuda/kernels/matmul/library_matmul.h"

#include "plait/backend/cuda/blas.h"
#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/matmul/unfinished_sums.h"

namespace plait::cuda {
namespace {

TensorView for_blas(const TensorView& matrix, DType dtype, ScratchArea area) {
  if (matrix.dtype == dtype && (has_aligned_rows(matrix) || has_aligned_rows(matrix.transposed()))) return matrix;
  const TensorView copied = scratch_matrix(area, dtype, matrix.shape[0], matrix.shape[1]);
  convert(matrix, copied);
  return copied;
}

}  // namespace

void multiply(const TensorView& x, const TensorView& w, const TensorView& sums, int variant) {
  if (sums.size() == 0 || x.width() == 0) return fill(sums, 0);
  blas_matmul(for_blas(x, w.dtype, ScratchArea::first), for_blas(w, w.dtype, ScratchArea::second), sums,
              std::max(variant - kFirstBlasVariant, 0));
}

void finish(const TensorView& first, const TensorView& second, const Epilogue& epilogue) {
  const UnfinishedSums pending(first, second, epilogue);
  const VectorView out(epilogue.out, 2, first.width());
  for_row_vectors(first.shape[first.rank - 2], first.width(),
                  [=] PLAIT_LAMBDA(int64_t row, int64_t i) { out.store(pending.finished(row, i), i, row); });
}

}  // namespace plait::cuda
