#pragma once

// The primitives for SSE2, which every x86-64 CPU has. vector.h says what each one does.

#include <emmintrin.h>

#include <array>
#include <cmath>

#include "plait/backend/cpu/simd/types.h"

namespace plait::cpu::PLAIT_ISA {

inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats sqrt(Floats x) { return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])}; }
inline Words widen(Halves halves) { return convert<Words>(halves); }
inline Halves upper_halves(Words words) { return convert<Halves>(words >> 16); }
inline Bytes lowest_bytes(Words words) { return convert<Bytes>(words); }
inline Floats from_bytes(const int8_t* bytes) { return convert<Floats>(Ints{bytes[0], bytes[1], bytes[2], bytes[3]}); }

inline void store_non_temporal(void* aligned, Words x) {
  _mm_stream_si128(static_cast<__m128i*>(aligned), as<__m128i>(x));
}
inline bool any(Ints mask) {
  const auto halves = as<std::array<uint64_t, 2>>(mask);
  return (halves[0] | halves[1]) != 0;
}

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

[[gnu::noinline]] inline Words look_up_bytes(Words table, Words codes) {
  const auto entries = as<std::array<uint8_t, sizeof table>>(table);
  auto bytes = as<std::array<uint8_t, sizeof codes>>(codes);
  for (uint8_t& byte : bytes) byte = entries[byte % 16];
  return as<Words>(bytes);
}

inline Floats from_f16(Halves halves) {
  const auto bits = convert<Words>(halves);
  const Words magnitude = (bits & 0x7FFF) << 13;
  const Words rebiased = magnitude + (112 << 23);
  // A subnormal is read as 2^-14 * (1 + fraction), less 2^-14.
  const auto subnormal = as<Words>(as<Floats>(rebiased + (1 << 23)) - 0x1p-14F);
  const Words finite = as<Ints>(magnitude) < (1 << 23) ? subnormal : rebiased;
  return as<Floats>((as<Ints>(magnitude) >= (31 << 23) ? magnitude | 0x7F800000 : finite) | (bits & 0x8000) << 16);
}

inline Halves to_f16(Floats x) {
  const Words magnitude = as<Words>(x) & 0x7FFFFFFF;
  const auto size = as<Floats>(magnitude);
  // Floats next to 0.5 are spaced as f16's subnormals are, so adding it does the rounding.
  const Words subnormal = as<Words>(size + 0.5F) - as<uint32_t>(0.5F);
  const Words normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const Words beyond = as<Ints>(magnitude) > 0x7F800000 ? splat(0x7E00U) : splat(0x7C00U);
  const Words half = size < 0x1p-14F ? subnormal : size < 0x1p16F ? normal : beyond;
  return convert<Halves>(half | ((as<Words>(x) >> 16) & 0x8000));
}

inline Ints add_short_pairs(Shorts x) { return as<Ints>(_mm_madd_epi16(as<__m128i>(x), _mm_set1_epi16(1))); }

}  // namespace plait::cpu::PLAIT_ISA
