#include <algorithm>
#include <chrono>

#include "plait/backend/cuda/blas.h"
#include "plait/backend/cuda/kernels/attention/kernels.h"
#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/moe/kernels.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"
#include "plait/backend/cuda/module.h"
#include "plait/backend/cuda/queue.h"
#include "plait/core/check.h"

#ifndef PLAIT_CUDA_TARGETS
#define PLAIT_CUDA_TARGETS "the host"
#endif

namespace plait::cuda {

extern const DeviceTables kDeviceTables;
extern const DeviceCollectives kDeviceCollectives;

namespace {

/// The shortest time of a call of `work`, which writes to `result`, over a few runs.
double least_seconds(const void* result, FunctionRef<void()> work) {
  constexpr int kRuns = 4;
  constexpr int kCalls = 8;
  auto least = std::chrono::duration<double>::max();
  for (int attempt = 0; attempt < kRuns; ++attempt) {
    const auto begun = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) work();
    std::byte first{};
    read_back(&first, result, 1);
    least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - begun);
  }
  return least.count() / kCalls;
}

/// The bandwidth of a copy, counting both the bytes read and the bytes written.
double measure_read_bandwidth() {
  const int64_t bytes = std::min(available_memory() / 64, 1024 * kMiB);
  const Buffer memory = allocate(2 * bytes);
  return 2.0 * bytes / least_seconds(memory.data(), [&] { queue_copy(memory.data(), memory.data() + bytes, bytes); });
}

/// The rate of cuBLASLt, on a square matrix large enough to give every multiprocessor work.
double measure_peak_rate(DType weights) {
  const DType dtype = is_float(weights) ? weights : DType::bf16;
  const int64_t size = round_up(int64_t{32} * current_gpu().multiprocessors, 128);
  const Buffer memory = allocate(2 * size * size * int64_t{sizeof(float)});
  const auto sums = TensorView::contiguous(memory.data(), DType::f32, {size, size}, Device::cuda);
  const auto x = TensorView::contiguous(sums.address(size), dtype, {size, size}, Device::cuda);
  fill(x, 0.7F);
  return 2.0 * size * size * size / least_seconds(sums.data, [&] { blas_matmul(x, x.transposed(), sums); });
}

std::string describe_build() {
  return concat("CUDA ", CUDART_VERSION / 1000, '.', CUDART_VERSION % 1000 / 10, " for " PLAIT_CUDA_TARGETS);
}

constexpr std::array kWeightFormats{kF32Weights, kBf16Weights, kF16Weights, kInt8Weights, kInt4Weights};
constexpr std::array kKvTypes{DType::f32, DType::bf16, DType::f16};

constexpr void provide_runtime(Runtime& runtime) {
  runtime.has_launch_latency = true;
  runtime.allocate = allocate;
  runtime.available_memory = available_memory;
  runtime.processor = [] { return concat(current_gpu().name, " with cuBLASLt ", cublasLtGetVersion()); };
  runtime.copy = queue_copy;
  runtime.read_back = read_back;
  runtime.run = run;
  runtime.repeat = repeat;
  runtime.measure_read_bandwidth = measure_read_bandwidth;
  runtime.measure_peak_rate = measure_peak_rate;
}

constexpr Backend make_backend() {
  Backend backend(Device::cuda, "cuda");
  backend.weight_formats = kWeightFormats;
  backend.matmul_variants = kFirstBlasVariant + kBlasAlgorithms;
  backend.kv_dtypes = kKvTypes;
  backend.page_tokens = kPageTokens;
  backend.max_head_dim = KvPages::kMaxHeadDim;
  // Tensor cores need 16 bits, so f32 would be slow.
  backend.scratch_kv_dtype = [](DType cached) { return cached; };
  provide_runtime(backend);
  provide_dense_layers(backend);
  provide_attention(backend);
  provide_experts(backend);
  provide_sequences(backend);
  return backend;
}

constexpr Backend kBackend = make_backend();

}  // namespace

extern "C" PLAIT_API constinit const Module plait_cuda_module{&kBackend, describe_build, describe_gpus, &kDeviceTables,
                                                              &kDeviceCollectives};

}  // namespace plait::cuda
