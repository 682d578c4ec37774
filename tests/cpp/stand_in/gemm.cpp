#include <numeric>
#include <vector>

#include "cublasLt.h"
#include "plait/backend/cuda/hardware.h"

namespace {

using plait::stand_in::insist;

/// The columns of a matrix, or its rows, one after another.
std::vector<float> lines_of(const void* data, const StandInLayout& layout, bool rows) {
  std::vector<float> lines(layout.rows * layout.columns);
  for (int64_t column = 0; column < layout.columns; ++column) {
    for (int64_t row = 0, at = column * layout.column_stride; row < layout.rows; ++row, ++at) {
      const auto* halves = static_cast<const uint16_t*>(data);
      lines[rows ? row * layout.columns + column : column * layout.rows + row] =
          layout.type == CUDA_R_32F    ? static_cast<const float*>(data)[at]
          : layout.type == CUDA_R_16BF ? plait::cuda::half_of<plait::cuda::Bf16>(halves[at], 0)
                                       : plait::cuda::half_of<plait::cuda::F16>(halves[at], 0);
    }
  }
  return lines;
}

}  // namespace

cublasStatus_t cublasLtMatrixLayoutInit(StandInLayout* layout, cudaDataType type, int64_t rows, int64_t columns,
                                        int64_t column_stride) {
  insist(rows > 0 && columns > 0 && column_stride >= rows, "a matrix has elements, and columns that lie apart");
  insist(column_stride % (type == CUDA_R_32F ? 4 : 8) == 0, "columns are as aligned as was promised");
  *layout = {type, rows, columns, column_stride};
  return {};
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDescOpaque_t* matmul, int attribute, const void* value,
                                              size_t bytes) {
  insist(bytes == sizeof(int32_t), "an operation is an int32_t");
  (attribute == CUBLASLT_MATMUL_DESC_TRANSA ? matmul->transposes_a : matmul->transposes_b) =
      *static_cast<const int32_t*>(value) == CUBLAS_OP_T;
  return {};
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, const cublasLtMatmulDescOpaque_t*, StandInLayout*,
                                              StandInLayout*, StandInLayout*, StandInLayout*,
                                              cublasLtMatmulPreferenceOpaque_t*, int wanted,
                                              cublasLtMatmulHeuristicResult_t* ranking, int* found) {
  *found = std::min(wanted, 3);
  for (int i = 0; i < *found; ++i) ranking[i] = {i, size_t{1000} * i};
  return {};
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, const cublasLtMatmulDescOpaque_t* matmul, const float* alpha,
                              const void* a, StandInLayout* a_layout, const void* b, StandInLayout* b_layout,
                              const float* beta, const void*, StandInLayout*, void* d, StandInLayout* d_layout,
                              const int*, void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const auto [transposes_a, transposes_b] = *matmul;
  const int64_t depth = transposes_a ? a_layout->rows : a_layout->columns;
  insist(a_layout->rows * a_layout->columns == d_layout->rows * depth &&
             (transposes_b ? b_layout->columns : b_layout->rows) == depth &&
             b_layout->rows * b_layout->columns == d_layout->columns * depth,
         "a matmul's shapes agree");
  insist(*alpha == 1 && *beta == 0 && a_layout->type == b_layout->type && d_layout->type == CUDA_R_32F,
         "a matmul is plain, from one type to f32");
  const std::array<const void*, 4> addresses{a, b, d, workspace};
  for (const void* address : addresses) plait::cuda::insist_aligned(address);
  const auto work = [=, options = *matmul, left = *a_layout, right = *b_layout, out = *d_layout] {
    std::fill_n(static_cast<std::byte*>(workspace), workspace_bytes, std::byte{0xFF});
    const std::vector<float> rows = lines_of(a, left, !options.transposes_a);
    const std::vector<float> columns = lines_of(b, right, options.transposes_b);
    for (int64_t column = 0; column < out.columns; ++column) {
      for (int64_t row = 0; row < out.rows; ++row) {
        const float* first = &rows[row * depth];
        static_cast<float*>(d)[column * out.column_stride + row] =
            static_cast<float>(std::inner_product(first, first + depth, &columns[column * depth], 0.0));
      }
    }
  };
  const cudaError_t status = plait::stand_in::enqueue(stream, std::as_bytes(std::span(addresses)), work);
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
