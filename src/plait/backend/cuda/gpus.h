#pragma once

#include <cublasLt.h>
#include <cuda_runtime.h>

#include <string>
#include <string_view>
#include <vector>

namespace plait::cuda {

/// Throws if a call failed. `doing` follows "while".
void check(cudaError_t status, std::string_view doing);
void check(cublasStatus_t status, std::string_view doing);

/// For releasing things, which must not throw. A failure that matters is lasting, and the next checked call has it too.
void dismiss(cudaError_t status);

/// Throws if there is no driver or no GPU.
std::vector<std::string> describe_gpus();

/// Makes a GPU this thread's for a while. Throws if there is no such GPU.
class OnGpu {
 public:
  explicit OnGpu(int index);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  int index_;
  int previous_ = 0;
};

/// What all of a GPU's streams share. It lasts as long as the process.
struct Gpu {
  /// It must be this thread's GPU. Throws if the kernels cannot run on it.
  static const Gpu& open(int index);

  std::string name;
  int processors = 0;
  cublasLtHandle_t blas = nullptr;
  cudaMemPool_t pool = nullptr;  // For scratch memory on callers' streams.
};

}  // namespace plait::cuda
