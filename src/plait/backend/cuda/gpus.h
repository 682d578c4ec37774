#pragma once

#include <cublasLt.h>
#include <cuda_runtime.h>

#include <string>
#include <string_view>
#include <vector>

namespace plait::cuda {

/// Throws if a call failed. The message says "while `doing`".
void check(cudaError_t status, std::string_view doing);
void check(cublasStatus_t status, std::string_view doing);

/// Clears an error without throwing, as code that releases resources must. Serious CUDA errors are sticky, so the next
/// checked call reports them too.
void clear_error(cudaError_t status);

/// Throws if there is no driver or no GPU.
std::vector<std::string> describe_gpus();

/// Makes a GPU the current device of this thread, until destroyed. Throws if there is no such GPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int index_;
  int previous_ = 0;
};

/// While any thread captures a graph as PyTorch does, CUDA fails every other thread's allocations and waits, and the
/// capture with them. Until this is destroyed, only this thread's own capture counts.
class CaptureModeGuard {
 public:
  CaptureModeGuard() { clear_error(cudaThreadExchangeStreamCaptureMode(&other_mode_)); }
  CaptureModeGuard(const CaptureModeGuard&) = delete;
  CaptureModeGuard& operator=(const CaptureModeGuard&) = delete;
  ~CaptureModeGuard() { clear_error(cudaThreadExchangeStreamCaptureMode(&other_mode_)); }

 private:
  cudaStreamCaptureMode other_mode_ = cudaStreamCaptureModeThreadLocal;
};

/// The state that all of a GPU's streams share. It lasts as long as the process.
struct Gpu {
  /// `index` must be this thread's current device. Throws if the kernels cannot run on that GPU.
  static const Gpu& open(int index);

  std::string name;
  int multiprocessors = 0;
  cublasLtHandle_t blas = nullptr;
  cudaMemPool_t pool = nullptr;  // For scratch memory on callers' streams.
};

}  // namespace plait::cuda
