#pragma once

// The part of cuBLASLt that the back end calls.

#include "cuda_runtime.h"

// NOLINTBEGIN(readability-identifier-naming, performance-enum-size): NVIDIA's names and types.

enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_ALLOC_FAILED, CUBLAS_STATUS_EXECUTION_FAILED };
enum cudaDataType { CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F };
enum { CUBLAS_OP_N, CUBLAS_OP_T };
enum { CUBLAS_COMPUTE_32F };
enum { CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB };
enum cublasLtMatmulPreferenceAttributes_t {
  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
};

using cublasLtHandle_t = void*;
struct StandInLayout {
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t column_stride;
};
using cublasLtMatrixLayoutOpaque_t = StandInLayout;
struct cublasLtMatmulDescOpaque_t {
  bool transposes_a;
  bool transposes_b;
};
struct cublasLtMatmulPreferenceOpaque_t {};
struct cublasLtMatmulHeuristicResult_t {
  int algo;
  size_t workspaceSize;
};

inline size_t cublasLtGetVersion() { return 0; }
inline const char* cublasLtGetStatusString(cublasStatus_t) { return "the stand-in failed"; }
inline cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return {}; }
inline cublasStatus_t cublasLtMatmulDescInit(cublasLtMatmulDescOpaque_t*, int, cudaDataType) { return {}; }
inline cublasStatus_t cublasLtMatmulPreferenceInit(cublasLtMatmulPreferenceOpaque_t*) { return {}; }
inline cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreferenceOpaque_t*, int, void*, size_t) {
  return {};
}

cublasStatus_t cublasLtMatrixLayoutInit(StandInLayout* layout, cudaDataType type, int64_t rows, int64_t columns,
                                        int64_t column_stride);
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDescOpaque_t* matmul, int attribute, const void* value,
                                              size_t bytes);
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, const cublasLtMatmulDescOpaque_t*, StandInLayout*,
                                              StandInLayout*, StandInLayout*, StandInLayout*,
                                              cublasLtMatmulPreferenceOpaque_t*, int wanted,
                                              cublasLtMatmulHeuristicResult_t* ranking, int* found);
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, const cublasLtMatmulDescOpaque_t* matmul, const float* alpha,
                              const void* a, StandInLayout* a_layout, const void* b, StandInLayout* b_layout,
                              const float* beta, const void*, StandInLayout*, void* d, StandInLayout* d_layout,
                              const int*, void* workspace, size_t workspace_bytes, cudaStream_t stream);

// NOLINTEND(readability-identifier-naming, performance-enum-size)
