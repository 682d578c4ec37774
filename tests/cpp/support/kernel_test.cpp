#include "kernel_test.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "mirror.h"
#include "plait/backend/cpu/dispatch.h"

namespace plait::cpu::emulated_dots {
extern const HostBackend kBackend;
}

namespace plait::test {

double round_to(DType dtype, double value) {
  if (dtype == DType::f32 || value == 0 || !std::isfinite(value)) return static_cast<float>(value);
  const bool half = dtype == DType::f16;
  const double spacing = std::ldexp(1.0, std::max(std::ilogb(value), half ? -14 : -126) - (half ? 10 : 7));
  const double rounded = std::nearbyint(value / spacing) * spacing;
  return half && std::abs(rounded) > 65504 ? rounded * HUGE_VAL : rounded;
}

std::vector<DType> KernelTest::supported(std::span<const DType> dtypes) {
  std::vector<DType> kept(dtypes.begin(), dtypes.end());
  std::erase_if(kept, [](DType dtype) { return on_gpu() && !is_float(dtype); });
  return kept;
}

bool KernelTest::rounds_activations(DType dtype) {
  if (on_gpu()) return dtype != DType::f32;
  const bool emulates_bf16 = backend().name == "emulated_dots" && cpu::runnable_paths().back()->name != "avx2";
  return dtype == DType::bf16 && (backend().name == "avx512_bf16" || emulates_bf16);
}

Matrix KernelTest::gaussian(int64_t rows, int64_t columns, float deviation) {
  Matrix matrix(rows, columns);
  std::normal_distribution<float> normal(0, deviation);
  for (float& value : matrix.data) value = normal(random_);
  return matrix;
}

int64_t KernelTest::uniform(int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(random_); }

std::vector<const Backend*> cpu_paths() {
  const std::vector<const HostBackend*> runnable = cpu::runnable_paths();
  std::vector<const Backend*> paths(runnable.begin(), runnable.end());
#ifdef PLAIT_HAS_EMULATED_DOTS
  if (paths.back()->name != "generic") paths.push_back(&cpu::emulated_dots::kBackend);
#endif
  return paths;
}

std::vector<const Backend*> paths_under_test() {
  std::vector<const Backend*> paths = cpu_paths();
  if (std::getenv("PLAIT_CUDA_MODULE") != nullptr) paths.push_back(&mirrored_gpu());
  return paths;
}

}  // namespace plait::test
