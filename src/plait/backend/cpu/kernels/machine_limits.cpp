// Measures what the machine can do at best, for benchmarks to compare with.

#include <algorithm>
#include <chrono>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/matmul/float_formats.h"
#include "plait/backend/cpu/kernels/matmul/integer_formats.h"
#include "plait/core/buffer.h"
#include "plait/core/system.h"
#include "plait/core/threads.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// The median time of `work(thread)` running on all threads at once.
double median_seconds(FunctionRef<void(int64_t)> work) {
  std::array<double, 3> seconds{};
  for (double& elapsed : seconds) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(thread_count(), work);
    elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return seconds[1];
}

void read_streams(const std::byte* data, int64_t bytes, int64_t streams) {
  const int64_t length = bytes / streams / kCacheLine * kCacheLine;
  for (int64_t offset = 0; offset < length; offset += kCacheLine) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      const std::byte* line = data + stream * length + offset;
      prefetch_line(line + 2 * kKiB);
      force_register(load<Words>(line));
    }
  }
}

template <class Sum, class Operand, Sum (*dot)(Sum, Operand, Operand)>
double peak_rate(int64_t products_per_lane) {
  constexpr int64_t kRounds = 4'000'000;
  constexpr int kSums = 12;  // Enough independent chains to hide the instruction's latency.
  const double seconds = median_seconds([](int64_t) {
    std::array<Sum, kSums> sums{};
    Operand operand{};
    for (int64_t i = 0; i < kRounds; ++i) {
#pragma GCC unroll 12
      for (Sum& sum : sums) {
        operand = force_register(operand);
        sum = force_register(dot(sum, operand, operand));
      }
    }
  });
  return static_cast<double>(thread_count() * kRounds * kSums * 2 * kLanes * products_per_lane) / seconds;
}

NarrowSums::Sums byte_products(NarrowSums::Sums sum, Words weights, Words /*x*/) {
  static constexpr std::array<uint32_t, 4> kInputs{0x01020304};
  return NarrowSums::dot(sum, weights, kInputs.data(), 0);
}

}  // namespace

double measure_read_bandwidth() {
  // The buffer is much larger than any cache.
  const int64_t total = std::min(1024 * kMiB, Machine().available_memory() / 2);
  const int64_t each = total / thread_count() / kCacheLine * kCacheLine;
  const Buffer memory = allocate_host(total);
  parallel_for(thread_count(), [&](int64_t thread) { std::memset(memory.data() + thread * each, 1, each); });
  double fastest = kInfinity;
  for (const int64_t streams : {1, 4, 8}) {
    const auto read = [&](int64_t thread) { read_streams(memory.data() + thread * each, each, streams); };
    fastest = std::min(fastest, median_seconds(read));
  }
  return static_cast<double>(each * thread_count()) / fastest;
}

double measure_peak_rate(DType dtype) {
  if (!is_float(format_of(dtype))) return peak_rate<NarrowSums::Sums, Words, byte_products>(4);
  return visit_float_format(dtype, []<class Format>(Format) {
    return peak_rate<Floats, decltype(Format::input({}, 0)), Format::dot>(kBlock / Format::kSteps);
  });
}

}  // namespace plait::cpu::PLAIT_ISA
