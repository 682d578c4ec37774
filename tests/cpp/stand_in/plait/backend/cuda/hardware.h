#pragma once

// A host version of backend/cuda/hardware.h, with instructions as NVIDIA's PTX manual defines them.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "plait/backend/cuda/registers.h"
#include "stand_in.h"

#define PLAIT_DEVICE inline
#define PLAIT_OUT_OF_LINE inline
#define PLAIT_LAMBDA
#define PLAIT_UNROLL
#define PLAIT_UNROLL_SOME
#define PLAIT_NO_UNROLL

namespace plait::cuda {

template <class Kernel>
cudaError_t start(Kernel kernel, unsigned blocks, cudaStream_t stream, bool /*early*/) {
  static_assert(sizeof kernel <= 4096 && Kernel::kThreads % kWarp == 0);
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&kernel);
  const auto arguments = std::as_bytes(std::span(&kernel, 1));
#else
  const std::span<const std::byte> arguments;
#endif
  return stand_in::enqueue(stream, arguments, [=] {
    for (int block = 0; block < static_cast<int>(blocks); ++block) {
      if constexpr (requires { typename Kernel::SharedMemory; }) {
        alignas(128) typename Kernel::SharedMemory shared;
        static_assert(sizeof shared <= kMaxSharedBytes);
        std::memset(static_cast<void*>(&shared), 0xFF, sizeof shared);
        stand_in::run_block(block, Kernel::kThreads, [&] { kernel(shared); });
      } else {
        stand_in::run_block(block, Kernel::kThreads, [&] { kernel(); });
      }
    }
  });
}

inline void await_earlier_kernels() {}
inline int thread_index() { return stand_in::running.thread; }
inline int block_index() { return stand_in::running.block; }
inline void sync_block() { stand_in::block_barrier(); }

/// Collects a value from every thread, has one thread transform them all, and returns the result.
template <int kThreads, class T, class Change>
const std::array<T, kThreads + 1>& across_block(T value, const Change& change) {
  static std::array<T, kThreads + 1> given;
  static std::array<T, kThreads + 1> outcome;
  given[thread_index()] = value;
  sync_block();
  if (thread_index() == 0) change(outcome = given);
  sync_block();
  return outcome;
}

template <int kThreads, class T, class Join>
T block_reduce(T value, Join join) {
  return across_block<kThreads>(value, [&](auto& all) {
    for (int i = kThreads - 1; i > 0; --i) all[i / 2] = join(all[i / 2], all[i]);
  })[0];
}

template <int kThreads, class T>
T block_sum_before(T value, T& total) {
  const auto& before = across_block<kThreads>(value, [](auto& all) {
    T sum{};
    for (T& each : all) sum += std::exchange(each, sum);
  });
  total = before[kThreads];
  return before[thread_index()];
}

/// The value that each lane passed. The result lasts until this lane's next such call.
template <class T>
const std::array<T, kWarp>& across_warp(const T& value) {
  static std::array<std::array<T, kWarp>, 2> given;
  auto& lanes = given[stand_in::running.warp_barriers % 2];
  lanes[thread_index() % kWarp] = value;
  stand_in::warp_barrier();
  return lanes;
}

inline void sync_warp() { stand_in::warp_barrier(); }

template <class T>
T shuffle(T value, int from_lane) {
  return across_warp(value)[from_lane & (kWarp - 1)];
}

template <class T>
T shuffle_xor(T value, int lanes) {
  return shuffle(value, thread_index() ^ lanes);
}

inline uint32_t ballot(bool vote) {
  uint32_t votes = 0;
  for (int lane = 0; const bool each : across_warp(vote)) votes |= uint32_t{each} << lane++;
  return votes;
}

template <class T, class Join>
T warp_reduce(T value, Join join) {
  std::array<T, kWarp> all = across_warp(value);
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) {
    for (int lane = 0; lane < lanes; ++lane) all[lane] = join(all[lane], all[lane + lanes]);
  }
  return all[0];
}

template <class T>
T atomic_add(T* address, T value) {
  return std::exchange(*address, *address + value);
}

template <class T>
T atomic_min(T* address, T value) {
  return std::exchange(*address, std::min(*address, value));
}

template <class T>
T atomic_compare_and_swap(T* address, T expected, T value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

inline int count_bits(uint32_t bits) { return std::popcount(bits); }
inline uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) { return (bits & mask) ^ flips; }

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= ((uint64_t{high} << 32 | low) >> 8 * (choice >> 4 * i & 7) & 0xFF) << 8 * i;
  return bytes;
}

inline float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float fast_exp(float x) { return std::exp(x); }
inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_divide(float a, float b) { return a / b; }

inline float widened(F16 half) {
  const uint32_t size = (half.bits & 0x7FFFU) << 13;
  const float value = size >= 0x0F800000 ? float_of(size | 0x7F800000) : float_of(size) * 0x1p112F;
  return half.bits >> 15 == 0 ? value : -value;
}

template <class T>
float half_of(uint32_t pair, int which) {
  const auto bits = static_cast<uint16_t>(pair >> 16 * which);
  return std::is_same_v<T, Bf16> ? float_of(uint32_t{bits} << 16) : widened(F16{bits});
}

template <class T>
uint32_t narrow_pair(float low, float high) {
  const auto to_even = [](uint32_t bits, int cut) { return (bits + (1U << (cut - 1)) - 1 + (bits >> cut & 1)) >> cut; };
  const auto narrow = [&](float x) -> uint32_t {
    const float size = std::abs(x);
    if (std::isnan(x)) return 0x7FFF;
    if (std::is_same_v<T, Bf16>) return to_even(bits_of(x), 16);
    return bits_of(x) >> 31 << 15 | (size < 0x1p-14F ? static_cast<uint32_t>(std::rint(size * 0x1p24F))
                                                     : std::min(to_even(bits_of(size * 0x1p-112F), 13), 0x7C00U));
  };
  return narrow(high) << 16 | narrow(low);
}

inline uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return narrow_pair<Bf16>(half_of<Bf16>(a, 0) - half_of<Bf16>(b, 0), half_of<Bf16>(a, 1) - half_of<Bf16>(b, 1));
}

template <class T>
void multiply_add(std::array<float, 4>& c, const Quad& a, uint32_t b0, uint32_t b1) {
  struct Fragments {
    std::array<float, 8> a;
    std::array<float, 4> b;
  } own;
  for (int i = 0; i < 8; ++i) own.a[i] = half_of<T>(a[i / 2], i % 2);
  for (int i = 0; i < 4; ++i) own.b[i] = half_of<T>(i < 2 ? b0 : b1, i % 2);
  const Fragments* lanes = across_warp(own).data();
  for (int i = 0; i < 4; ++i) {
    const int row = thread_index() % kWarp / 4 + i / 2 * 8;
    const int column = thread_index() % 4 * 2 + i % 2;
    double sum = c[i];
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
      sum += double{lanes[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + i / 2 * 2 + k % 2]} *
             lanes[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
    }
    c[i] = static_cast<float>(sum);
  }
}

inline void insist_aligned(const void* address, size_t bytes = sizeof(Quad)) {
  stand_in::insist(reinterpret_cast<uintptr_t>(address) % bytes == 0, "bytes that move at once are aligned");
}

inline std::array<uint32_t, 2> load_words(const void* address) {
  insist_aligned(address, 8);
  return *static_cast<const std::array<uint32_t, 2>*>(address);
}

inline void store_words(void* address, const std::array<uint32_t, 2>& words) {
  insist_aligned(address, 8);
  *static_cast<std::array<uint32_t, 2>*>(address) = words;
}

inline Quad load_quad(const void* address) {
  insist_aligned(address);
  return *static_cast<const Quad*>(address);
}

inline Quad stream_quad(const void* address) { return load_quad(address); }

inline void store_quad(void* address, const Quad& words) {
  insist_aligned(address);
  *static_cast<Quad*>(address) = words;
}

template <bool kTransposed>
Quad load_matrices(const void* row) {
  const auto& rows = across_warp(load_quad(row));
  const int g = thread_index() % kWarp / 4;
  const int t = thread_index() % 4;
  Quad pairs;
  for (int m = 0; m < 4; ++m) {
    const auto element = [&](int i, int j) { return rows[8 * m + i][j / 2] >> j % 2 * 16 & 0xFFFF; };
    pairs[m] = kTransposed ? element(2 * t + 1, g) << 16 | element(2 * t, g) : rows[8 * m + g][t];
  }
  return pairs;
}

struct CopyUnderWay {
  void* shared;
  Quad words;
  int groups_ended = 0;  // Since it started.
  size_t bytes = sizeof(Quad);
};

inline std::array<std::vector<CopyUnderWay>, 1024> copies_under_way;

/// The destination holds NaN until the copy is awaited.
inline void start_copy(void* shared, const void* global, bool present = true) {
  copies_under_way[thread_index()].push_back({shared, present ? load_quad(global) : Quad{}});
  store_quad(shared, {~0U, ~0U, ~0U, ~0U});
}

inline void start_words_copy(void* shared, const void* global, bool present) {
  const auto words = present ? load_words(global) : std::array<uint32_t, 2>{};
  copies_under_way[thread_index()].push_back({shared, {words[0], words[1]}, 0, sizeof words});
  store_words(shared, {~0U, ~0U});
}

inline void end_copy_group() {
  for (CopyUnderWay& copy : copies_under_way[thread_index()]) ++copy.groups_ended;
}

template <int kLatest>
void await_copy_groups_but() {
  std::erase_if(copies_under_way[thread_index()], [](const CopyUnderWay& copy) {
    if (copy.groups_ended > kLatest) std::memcpy(copy.shared, copy.words.data(), copy.bytes);
    return copy.groups_ended > kLatest;
  });
}

inline void await_copies() { await_copy_groups_but<-1>(); }

inline void prefetch(const void* global) { static_cast<void>(*static_cast<const volatile std::byte*>(global)); }

}  // namespace plait::cuda
