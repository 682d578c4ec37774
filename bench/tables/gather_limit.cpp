// The most rows a second that this machine gathers: a sum of 256-byte rows whose numbers are known, fetched ahead.
// Python loads it, to time it in turns with lookups.

#include <cstdint>

namespace {

using Floats [[gnu::vector_size(64)]] = float;
constexpr int64_t kLines = 4;
constexpr int64_t kAhead = 32;

#ifdef __x86_64__
[[gnu::target_clones("avx512f", "avx2", "default")]]
#endif
float sum_rows(const Floats* rows, const int64_t* numbers, int64_t count) {
  Floats sum{};
  for (int64_t i = 0; i < count; ++i) {
    const Floats* ahead = rows + kLines * numbers[i + kAhead < count ? i + kAhead : i];
    const Floats* row = rows + kLines * numbers[i];
#pragma GCC unroll 4
    for (int64_t line = 0; line < kLines; ++line) __builtin_prefetch(ahead + line, 0, 2);
    sum += (row[0] + row[1]) + (row[2] + row[3]);
  }
  float total = 0;
  for (int lane = 0; lane < 16; ++lane) total += sum[lane];
  return total;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] float gather(const void* rows, const int64_t* numbers, int64_t count,
                                                       int threads) {
  float total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
  for (int thread = 0; thread < threads; ++thread) {
    const int64_t first = count * thread / threads;
    total += sum_rows(static_cast<const Floats*>(rows), numbers + first, count * (thread + 1) / threads - first);
  }
  return total;
}
