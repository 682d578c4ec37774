#pragma once

// Everything under simd/ and kernels/ is compiled once per instruction set, into the namespace that PLAIT_ISA names,
// so the linker can never hand one path's inline function to another.

#include <cstdint>

namespace plait::cpu::PLAIT_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
/// One 16-bit value for each lane: half a register.
using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;
/// One signed byte for each lane.
using Bytes [[gnu::vector_size(kLanes)]] = int8_t;
/// Two 16-bit values in each lane. Unsigned, so that sums may wrap around.
using Shorts [[gnu::vector_size(4 * kLanes)]] = uint16_t;
using SignedShorts [[gnu::vector_size(4 * kLanes)]] = int16_t;

/// The same bits as another type.
template <class To, class From>
[[gnu::always_inline]] inline To as(From value) {
  return __builtin_bit_cast(To, value);
}

/// Each lane's value as another type.
template <class To, class From>
[[gnu::always_inline]] inline To convert(From value) {
  return __builtin_convertvector(value, To);
}

/// Makes the compiler compute `value` here, in a register, and treat the result as unknown.
template <class Vector>
[[gnu::always_inline]] inline Vector force_register(Vector value) {
#ifdef __aarch64__
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+v"(value));
#endif
  return value;
}

/// Makes the compiler forget where `pointer` points.
template <class T>
[[gnu::always_inline]] inline T* hide_address(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

/// Prefetches a cache line into L2. Without the empty asm statement, GCC would conclude that a function that only
/// prefetches has no effect, and drop its calls.
[[gnu::always_inline]] inline void prefetch_line(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

// Unlike adding zero, subtracting it changes no float, so it compiles to nothing.
[[gnu::always_inline]] inline Floats splat(float value) { return value - Floats{}; }
[[gnu::always_inline]] inline Words splat(uint32_t value) { return value - Words{}; }

}  // namespace plait::cpu::PLAIT_ISA
