#pragma once

// The primitives for AArch64, with and without its dotprod and i8mm extensions. vector.h says what each one does.

#include <arm_neon.h>

#include "plait/backend/cpu/simd/types.h"

namespace plait::cpu::PLAIT_ISA {

inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats sqrt(Floats x) { return vsqrtq_f32(x); }
inline void store_non_temporal(void* aligned, Words x) { *static_cast<Words*>(aligned) = x; }
inline bool any(Ints mask) { return vmaxvq_u32(as<uint32x4_t>(mask)) != 0; }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats from_f16(Halves halves) { return vcvt_f32_f16(as<float16x4_t>(halves)); }
inline Halves to_f16(Floats x) { return as<Halves>(vcvt_f16_f32(x)); }
inline Words widen(Halves halves) { return convert<Words>(halves); }
inline Halves upper_halves(Words words) { return convert<Halves>(words >> 16); }
inline Bytes lowest_bytes(Words words) { return convert<Bytes>(words); }
inline Floats from_bytes(const int8_t* bytes) {
  int32_t four = 0;
  __builtin_memcpy(&four, bytes, sizeof four);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(as<int8x8_t>(vdup_n_s32(four))))));
}

inline Words look_up_bytes(Words table, Words codes) {
  return as<Words>(vqtbl1q_u8(as<uint8x16_t>(table), as<uint8x16_t>(codes)));
}

inline Ints add_short_pairs(Shorts x) { return vpaddlq_s16(as<int16x8_t>(x)); }

#ifdef __ARM_FEATURE_DOTPROD
#define PLAIT_BYTE_DOT

#ifdef __ARM_FEATURE_MATMUL_INT8
#define PLAIT_BYTE_MATRICES
constexpr int kByteDotBias = 0;

template <int kLane>
inline Ints dot_with_lane(Ints sum, Words unsigned_bytes, int8x16_t words) {
  return vusdotq_laneq_s32(sum, as<uint8x16_t>(unsigned_bytes), words, kLane);
}

/// Each operand is two rows of eight bytes. Lane 2i + j gains the dot product of unsigned row i and signed row j.
inline Ints multiply_byte_matrices(Ints sum, Words unsigned_rows, Words signed_rows) {
  return vusmmlaq_s32(sum, as<uint8x16_t>(unsigned_rows), as<int8x16_t>(signed_rows));
}
#else
constexpr int kByteDotBias = 128;  // Both operands must be signed.

template <int kLane>
inline Ints dot_with_lane(Ints sum, Words unsigned_bytes, int8x16_t words) {
  return vdotq_laneq_s32(sum, as<int8x16_t>(unsigned_bytes ^ 0x80808080), words, kLane);
}
#endif

/// The instruction broadcasts a lane itself, so one load serves four words.
[[gnu::always_inline]] inline Ints dot_bytes(Ints sum, Words unsigned_bytes, const uint32_t* words, int index) {
  const auto four = as<int8x16_t>(vld1q_u32(words + index / 4 * 4));
  switch (index % 4) {
    case 0: return dot_with_lane<0>(sum, unsigned_bytes, four);
    case 1: return dot_with_lane<1>(sum, unsigned_bytes, four);
    case 2: return dot_with_lane<2>(sum, unsigned_bytes, four);
    default: return dot_with_lane<3>(sum, unsigned_bytes, four);
  }
}
#endif

}  // namespace plait::cpu::PLAIT_ISA
