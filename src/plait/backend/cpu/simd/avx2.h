#pragma once

// The primitives for AVX2 with FMA and F16C, with and without VNNI. vector.h says what each one does.

#include <immintrin.h>

#include "plait/backend/cpu/simd/types.h"

namespace plait::cpu::PLAIT_ISA {

inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
inline void store_non_temporal(void* aligned, Words x) {
  _mm256_stream_si256(static_cast<__m256i*>(aligned), as<__m256i>(x));
}
inline bool any(Ints mask) { return _mm256_movemask_ps(as<__m256>(mask)) != 0; }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats from_f16(Halves halves) { return _mm256_cvtph_ps(as<__m128i>(halves)); }
inline Halves to_f16(Floats x) { return as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Words widen(Halves halves) { return as<Words>(_mm256_cvtepu16_epi32(as<__m128i>(halves))); }
inline Halves upper_halves(Words words) {
  const __m256i packed = _mm256_shuffle_epi8(as<__m256i>(words), _mm256_set1_epi64x(0x0F0E0B0A07060302));
  return as<Halves>(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0b1000)));
}
inline Bytes lowest_bytes(Words words) {
  const __m256i packed = _mm256_shuffle_epi8(as<__m256i>(words), _mm256_set1_epi32(0x0C080400));
  const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1));
  return as<Bytes>(_mm_cvtsi128_si64(both));
}
inline Floats from_bytes(const int8_t* bytes) {
  return convert<Floats>(as<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes))));
}

inline Shorts multiply_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
  return as<Shorts>(_mm256_maddubs_epi16(as<__m256i>(unsigned_bytes), as<__m256i>(signed_bytes)));
}

inline Words look_up_bytes(Words table, Words codes) {
  return as<Words>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(codes)));
}

inline Ints add_short_pairs(Shorts x) { return as<Ints>(_mm256_madd_epi16(as<__m256i>(x), _mm256_set1_epi16(1))); }

#ifdef __AVXVNNI__
#define PLAIT_BYTE_DOT
constexpr int kByteDotBias = 0;

inline Ints dot_bytes(Ints sum, Words unsigned_bytes, const uint32_t* words, int index) {
  return as<Ints>(
      _mm256_dpbusd_avx_epi32(as<__m256i>(sum), as<__m256i>(unsigned_bytes), as<__m256i>(splat(words[index]))));
}
#endif

}  // namespace plait::cpu::PLAIT_ISA
