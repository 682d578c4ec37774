#pragma once

// All that kernels know of a GPU. The tests put a stand-in for the host in this header's place.

#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <type_traits>

#include "plait/backend/cuda/registers.h"

#define PLAIT_DEVICE __device__ __forceinline__
#define PLAIT_OUT_OF_LINE __device__ __noinline__
#define PLAIT_LAMBDA __device__
#define PLAIT_UNROLL _Pragma("unroll")
#define PLAIT_UNROLL_SOME _Pragma("unroll 8")
#define PLAIT_NO_UNROLL _Pragma("unroll 1")

namespace plait::cuda {

/// By default, the assembler saves registers by moving loads down to where they are used. A kernel that is limited by
/// memory prevents that with `kResidentBlocks`: how few of its blocks a multiprocessor need hold.
template <class Kernel>
constexpr int kResidentBlocksOf = 0;
template <class Kernel>
  requires requires { Kernel::kResidentBlocks; }
constexpr int kResidentBlocksOf<Kernel> = Kernel::kResidentBlocks;

/// From sm_90 on, a kernel may start before those ahead of it have ended, however many. It must call this before it
/// writes anything, or reads what any kernel may have written, and before it ends. `enter` calls it first, unless the
/// kernel has `kAwaitsEarlierKernels`.
PLAIT_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class Kernel>
constexpr bool kAwaitsItself = false;
template <class Kernel>
  requires requires { Kernel::kAwaitsEarlierKernels; }
constexpr bool kAwaitsItself<Kernel> = Kernel::kAwaitsEarlierKernels;

template <class Kernel>
constexpr size_t kSharedBytesOf = 0;
template <class Kernel>
  requires requires { typename Kernel::SharedMemory; }
constexpr size_t kSharedBytesOf<Kernel> = sizeof(typename Kernel::SharedMemory);

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kResidentBlocksOf<Kernel>)
    enter(const __grid_constant__ Kernel kernel) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  if constexpr (!kAwaitsItself<Kernel>) await_earlier_kernels();
  if constexpr (requires { typename Kernel::SharedMemory; }) {
    extern __shared__ __align__(128) unsigned char shared[];
    kernel(*reinterpret_cast<typename Kernel::SharedMemory*>(shared));
  } else {
    kernel();
  }
}

/// Gets a kernel ready for the current GPU, once for each thread, and returns whether it may start early there.
template <class Kernel>
bool prepare() {
  thread_local int prepared_gpu = -1;
  thread_local bool waits = false;
  int gpu = 0;
  if (cudaGetDevice(&gpu) != cudaSuccess || gpu == prepared_gpu) return waits;
  // The 48 KiB that a kernel gets without asking must also hold what `block_reduce` uses.
  if constexpr (kSharedBytesOf<Kernel> > 44 * 1024)
    cudaFuncSetAttribute(enter<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytesOf<Kernel>);
  cudaFuncAttributes built{};
  if (cudaFuncGetAttributes(&built, enter<Kernel>) == cudaSuccess) prepared_gpu = gpu;
  return waits = built.ptxVersion >= 90;  // Code from older PTX does not wait, whatever GPU it runs on.
}

/// Has `Kernel::kThreads` threads in each block call `kernel`, with the block's `Kernel::SharedMemory` if there is one.
/// With `early`, the blocks may start while the kernel ahead still runs.
template <class Kernel>
cudaError_t start(const Kernel& kernel, unsigned blocks, cudaStream_t stream, bool early) {
  static_assert(kSharedBytesOf<Kernel> <= kMaxSharedBytes);
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = prepare<Kernel>() && early ? 1 : 0;
  const cudaLaunchConfig_t config{blocks, Kernel::kThreads, kSharedBytesOf<Kernel>, stream, &overlap, attributes};
  cudaLaunchKernelEx(&config, enter<Kernel>, kernel);
  return cudaGetLastError();
}

PLAIT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
PLAIT_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }

// Every lane of a warp must make these calls together.

constexpr unsigned kAllLanes = 0xFFFFFFFF;

PLAIT_DEVICE void sync_warp() { __syncwarp(); }

template <class T>
PLAIT_DEVICE T shuffle(T value, int from_lane) {
  return __shfl_sync(kAllLanes, value, from_lane);
}

template <class T>
PLAIT_DEVICE T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(kAllLanes, value, lanes);
}

/// Bit i is lane i's `vote`.
PLAIT_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }

/// Gives every lane the result.
template <class T, class Join>
PLAIT_DEVICE T warp_reduce(T value, Join join) {
  PLAIT_UNROLL
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) value = join(value, shuffle_xor(value, lanes));
  return shuffle(value, 0);
}

/// c[16, 8] += a[16, 16]·b[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds neighbouring pairs that start at:
/// in a, (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8); in b, down a column, (2t, g) and (2t + 8, g); and in c,
/// (g, 2t) and (g + 8, 2t).
template <class T>
PLAIT_DEVICE void multiply_add(std::array<float, 4>& c, const Quad& a, uint32_t b0, uint32_t b1) {
#define PLAIT_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Bf16>) {
    PLAIT_MMA("bf16");
  } else {
    PLAIT_MMA("f16");
  }
#undef PLAIT_MMA
}

/// Reads four 8 by 8 matrices from shared memory. Lane 8m + r gives row r of matrix m, and each lane gets of each
/// matrix the pair at (g, 2t), or transposed, the pair down from (2t, g).
template <bool kTransposed>
PLAIT_DEVICE Quad load_matrices(const void* row) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  Quad pairs;
#define PLAIT_LDMATRIX(order)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])            \
               : "r"(address)                                                              \
               : "memory")
  if constexpr (kTransposed) {
    PLAIT_LDMATRIX(".trans");
  } else {
    PLAIT_LDMATRIX("");
  }
#undef PLAIT_LDMATRIX
  return pairs;
}

// Every thread of a block must make these calls together. Each is a barrier.

PLAIT_DEVICE void sync_block() { __syncthreads(); }

/// Gives every thread the result.
template <int kThreads, class T, class Join>
PLAIT_DEVICE T block_reduce(T value, Join join) {
  __shared__ T of_warps[kThreads / kWarp];
  value = warp_reduce(value, join);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warps[0];
  PLAIT_UNROLL
  for (int warp = 1; warp < kThreads / kWarp; ++warp) value = join(value, of_warps[warp]);
  __syncthreads();
  return value;
}

/// The sum over the threads before this one.
template <int kThreads, class T>
PLAIT_DEVICE T block_sum_before(T value, T& total) {
  __shared__ T of_warps[kThreads / kWarp];
  const int lane = thread_index() % kWarp;
  PLAIT_UNROLL
  for (int lanes = 1; lanes < kWarp; lanes *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, lanes);
    if (lane >= lanes) value += earlier;
  }
  if (lane == kWarp - 1) of_warps[thread_index() / kWarp] = value;
  const T in_warp = __shfl_up_sync(kAllLanes, value, 1);
  __syncthreads();
  T before{};
  total = T{};
  PLAIT_UNROLL
  for (int warp = 0; warp < kThreads / kWarp; ++warp) {
    if (warp == thread_index() / kWarp) before = total;
    total += of_warps[warp];
  }
  __syncthreads();
  return lane > 0 ? before + in_warp : before;
}

// These move 8 aligned bytes.

PLAIT_DEVICE std::array<uint32_t, 2> load_words(const void* address) {
  const uint2 words = *static_cast<const uint2*>(address);
  return {words.x, words.y};
}

PLAIT_DEVICE void store_words(void* address, const std::array<uint32_t, 2>& words) {
  *static_cast<uint2*>(address) = {words[0], words[1]};
}

/// As `start_copy`.
PLAIT_DEVICE void start_words_copy(void* shared, const void* global, bool present) {
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared))),
      "l"(global), "r"(present ? 8 : 0)
      : "memory");
}

// These move 16 aligned bytes.

PLAIT_DEVICE Quad load_quad(const void* address) {
  const uint4 words = *static_cast<const uint4*>(address);
  return {words.x, words.y, words.z, words.w};
}

/// Loads data that is read only once, and so should not evict other data from the cache.
PLAIT_DEVICE Quad stream_quad(const void* address) {
  const uint4 words = __ldcs(static_cast<const uint4*>(address));
  return {words.x, words.y, words.z, words.w};
}

PLAIT_DEVICE void store_quad(void* address, const Quad& words) {
  *static_cast<uint4*>(address) = {words[0], words[1], words[2], words[3]};
}

/// Starts a copy from global to shared memory. The copy is complete once this thread has called `await_copies`.
PLAIT_DEVICE void start_copy(void* shared, const void* global) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared))),
      "l"(global)
      : "memory");
}

/// The same, but unless `present`, reads nothing and writes zeros.
PLAIT_DEVICE void start_copy(void* shared, const void* global, bool present) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared))),
      "l"(global), "r"(present ? 16 : 0)
      : "memory");
}

PLAIT_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Makes a group of the copies that this thread has started since the last group. It may be empty.
PLAIT_DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLatest>
PLAIT_DEVICE void await_copy_groups_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}

/// Starts to bring a line of 128 bytes into the cache that all multiprocessors share.
PLAIT_DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// These return the old value. They are for 32-bit and unsigned 64-bit integers, whose sums do not depend on the order.

template <class T>
using AtomicWord = std::conditional_t<sizeof(T) == 8, unsigned long long, T>;

template <class T>
PLAIT_DEVICE T atomic_add(T* address, T value) {
  return atomicAdd(reinterpret_cast<AtomicWord<T>*>(address), value);
}

template <class T>
PLAIT_DEVICE T atomic_min(T* address, T value) {
  return atomicMin(reinterpret_cast<AtomicWord<T>*>(address), value);
}

template <class T>
PLAIT_DEVICE T atomic_compare_and_swap(T* address, T expected, T value) {
  return atomicCAS(reinterpret_cast<AtomicWord<T>*>(address), expected, value);
}

PLAIT_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }

/// Byte i of the result is the byte of (low, high) whose number, from 0 to 7, is in nibble i of `choice`.
PLAIT_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  return __byte_perm(low, high, choice);
}

/// a - b, for pairs of bf16.
PLAIT_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t difference;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(difference) : "r"(b), "r"(0xBF80BF80), "r"(a));
  return difference;
}

/// (bits & mask) ^ flips. The compiler would take two instructions for it if both are constants.
PLAIT_DEVICE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
  return result;
}

/// Rounds both to the nearest `T`, ties to even.
template <class T>
PLAIT_DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

PLAIT_DEVICE float widened(F16 half) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(half.bits));
  return wide;
}

PLAIT_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }
PLAIT_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }

// Approximations, accurate enough for results that are then rounded to 16 bits.

PLAIT_DEVICE float fast_exp(float x) { return __expf(x); }
PLAIT_DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }

PLAIT_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace plait::cuda
