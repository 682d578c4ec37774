#pragma once

// Forced into one more build of the kernels, this lets any AVX-512 CPU check the avx512_bf16 path, and any AVX2 CPU the
// avx_vnni path. It spells out their extra instructions as Intel's manual defines them.

#include <immintrin.h>

#include <array>
#include <cstdint>

namespace emulated {

#ifdef __AVX512F__
using Register = __m512i;
#else
using Register = __m256i;
#endif
using Ints [[gnu::vector_size(sizeof(Register))]] = int32_t;
using Words [[gnu::vector_size(sizeof(Register))]] = uint32_t;

#ifdef __AVX512F__
inline __m512 vdpbf16ps(__m512 sum, __m512bh first, __m512bh second) {
  const auto a = __builtin_bit_cast(Words, first);
  const auto b = __builtin_bit_cast(Words, second);
  sum = _mm512_fmadd_ps(__builtin_bit_cast(__m512, a & 0xFFFF0000), __builtin_bit_cast(__m512, b & 0xFFFF0000), sum);
  return _mm512_fmadd_ps(__builtin_bit_cast(__m512, a << 16), __builtin_bit_cast(__m512, b << 16), sum);
}

inline __m512bh vcvtne2ps2bf16(__m512 second, __m512 first) {
  std::array<uint16_t, 32> halves{};
  for (int i = 0; i < 32; ++i) {
    const float x = i < 16 ? first[i] : second[i - 16];
    const auto bits = __builtin_bit_cast(uint32_t, x);
    const uint32_t nearest = (bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits + 0x7FFF + (bits >> 16 & 1);
    halves[i] = (__builtin_isnan(x) != 0 ? bits | 0x400000 : nearest) >> 16;
  }
  return __builtin_bit_cast(__m512bh, halves);
}
#endif

/// Inlined, it would make the kernels many times larger and slower to compile.
[[gnu::noinline]] inline Register vpdpbusd(Register sum, Register unsigned_bytes, Register signed_bytes) {
  auto total = __builtin_bit_cast(Ints, sum);
  for (int shift = 0; shift < 32; shift += 8) {
    const Words u = __builtin_bit_cast(Words, unsigned_bytes) >> shift & 0xFF;
    const Ints s = __builtin_bit_cast(Ints, __builtin_bit_cast(Words, signed_bytes) << (24 - shift)) >> 24;
    total += __builtin_bit_cast(Ints, u) * s;
  }
  return __builtin_bit_cast(Register, total);
}

}  // namespace emulated

// NOLINTBEGIN(bugprone-reserved-identifier)
#ifdef __AVX512F__
#define __AVX512BF16__ 1
#undef __AVX512VNNI__
#define __AVX512VNNI__ 1
#define _mm512_cvtne2ps_pbh emulated::vcvtne2ps2bf16
#define _mm512_dpbf16_ps emulated::vdpbf16ps
#define _mm512_dpbusd_epi32 emulated::vpdpbusd
#else
#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 emulated::vpdpbusd
#endif
// NOLINTEND(bugprone-reserved-identifier)
