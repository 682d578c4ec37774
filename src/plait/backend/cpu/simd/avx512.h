#pragma once

// The primitives for AVX-512, with and without its bf16 and VNNI extensions. vector.h says what each one does.

#include <immintrin.h>

#include "plait/backend/cpu/simd/types.h"

namespace plait::cpu::PLAIT_ISA {

// The unmasked intrinsics make GCC 12 warn of uninitialised values. A full mask gives the same instructions.
constexpr __mmask16 kAllLanes = 0xFFFF;

inline Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(kAllLanes, a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(kAllLanes, a, b); }
inline Floats sqrt(Floats x) { return _mm512_maskz_sqrt_ps(kAllLanes, x); }
inline void store_non_temporal(void* aligned, Words x) {
  _mm512_stream_si512(static_cast<__m512i*>(aligned), as<__m512i>(x));
}
inline bool any(Ints mask) { return _mm512_movepi32_mask(as<__m512i>(mask)) != 0; }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats from_f16(Halves halves) { return _mm512_maskz_cvtph_ps(kAllLanes, as<__m256i>(halves)); }
inline Halves to_f16(Floats x) { return as<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT)); }
inline Words widen(Halves halves) { return as<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, as<__m256i>(halves))); }
inline Halves upper_halves(Words words) { return convert<Halves>(words >> 16); }
inline Bytes lowest_bytes(Words words) { return convert<Bytes>(words); }
inline Floats from_bytes(const int8_t* bytes) {
  return convert<Floats>(as<Ints>(_mm512_maskz_cvtepi8_epi32(kAllLanes, _mm_loadu_epi8(bytes))));
}

template <class Vector>
[[gnu::always_inline]] inline Vector load_first(const void* source, int64_t count, Vector fill) {
  const __mmask16 lanes = (1U << count) - 1;
  if constexpr (sizeof fill == 64) return as<Vector>(_mm512_mask_loadu_epi32(as<__m512i>(fill), lanes, source));
  if constexpr (sizeof fill == 32) return as<Vector>(_mm256_mask_loadu_epi16(as<__m256i>(fill), lanes, source));
  if constexpr (sizeof fill == 16) return as<Vector>(_mm_mask_loadu_epi8(as<__m128i>(fill), lanes, source));
}

template <class Vector>
[[gnu::always_inline]] inline void store_first(void* destination, int64_t count, Vector vector) {
  const __mmask16 lanes = (1U << count) - 1;
  if constexpr (sizeof vector == 64) _mm512_mask_storeu_epi32(destination, lanes, as<__m512i>(vector));
  if constexpr (sizeof vector == 32) _mm256_mask_storeu_epi16(destination, lanes, as<__m256i>(vector));
  if constexpr (sizeof vector == 16) _mm_mask_storeu_epi8(destination, lanes, as<__m128i>(vector));
}

inline Shorts multiply_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
  return as<Shorts>(_mm512_maddubs_epi16(as<__m512i>(unsigned_bytes), as<__m512i>(signed_bytes)));
}

inline Words look_up_bytes(Words table, Words codes) {
  return as<Words>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(codes)));
}

inline Ints add_short_pairs(Shorts x) { return as<Ints>(_mm512_madd_epi16(as<__m512i>(x), _mm512_set1_epi16(1))); }

#ifdef __AVX512BF16__
#define PLAIT_BF16_DOT

/// Two vectors as bf16, one after the other. Subnormals become 0, as the dot instruction would take them.
inline Words pack_bf16(Floats first, Floats second) { return as<Words>(_mm512_cvtne2ps_pbh(second, first)); }

/// Lane i holds the halves i and i + 16 of `halves`.
inline Words pair_halves(Words halves) {
  const auto all = as<Shorts>(halves);
  return as<Words>(__builtin_shufflevector(all, all, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9,
                                           25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
}

inline Words pair_halves(Halves first, Halves second) {
  return pair_halves(
      as<Words>(_mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512(as<__m256i>(first)), as<__m256i>(second), 1)));
}

/// sum + the two products of each lane's bf16 pairs.
inline Floats dot_bf16(Floats sum, Words a, Words b) { return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b)); }
#endif

#ifdef __AVX512VNNI__
#define PLAIT_BYTE_DOT
constexpr int kByteDotBias = 0;

inline Ints dot_bytes(Ints sum, Words unsigned_bytes, const uint32_t* words, int index) {
  return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sum), as<__m512i>(unsigned_bytes), as<__m512i>(splat(words[index]))));
}
#endif

}  // namespace plait::cpu::PLAIT_ISA
