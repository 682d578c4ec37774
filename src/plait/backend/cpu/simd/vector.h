#pragma once

// The vector layer that kernels are written in. Each instruction set supplies these primitives:
//
//   max(a, b), min(a, b)        on x86, b where either is NaN
//   sqrt(x)                     correctly rounded
//   any(mask)                   whether a comparison holds in any lane
//   fma(a, b, c)                a * b + c, fused where the CPU can
//   from_f16, to_f16            IEEE half precision, rounding to nearest even
//   widen(halves)               each lane's 16 bits as 32
//   upper_halves(words)         the upper 16 bits of each lane
//   lowest_bytes(words)         the lowest 8 bits of each lane
//   from_bytes(address)         a signed byte for each lane, as floats
//   store_non_temporal(to, x)   on x86, to memory and past the caches; `fence_non_temporal` must follow
//   load_first, store_first     of fewer lanes than a vector has; only AVX-512 has its own
//   multiply_byte_pairs(u, s)   u₀s₀ + u₁s₁ for each two bytes; may saturate beyond 16 bits
//   look_up_bytes(table, codes) for each byte below 16, that entry of a table that is repeated every 16 bytes
//   add_short_pairs(x)          each lane's two signed 16-bit halves, added
//
// One that defines PLAIT_BYTE_DOT also supplies:
//
//   dot_bytes(sum, u, words, i) sum + Σ (u - kByteDotBias)·s over each lane's four bytes, where s is words[i]'s

#include <array>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX512F__)
#include "plait/backend/cpu/simd/avx512.h"
#elif defined(__AVX2__)
#include "plait/backend/cpu/simd/avx2.h"
#elif defined(__aarch64__)
#include "plait/backend/cpu/simd/neon.h"
#else
#include "plait/backend/cpu/simd/sse2.h"
#endif
#include "plait/core/dtype.h"

namespace plait::cpu::PLAIT_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class Vector = Floats>
[[gnu::always_inline]] inline Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
[[gnu::always_inline]] inline void store(void* destination, Vector vector) {
  std::memcpy(destination, &vector, sizeof vector);
}

/// Orders non-temporal stores before later ones, such as the one that tells another core of them.
inline void fence_non_temporal() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

#ifndef __AVX512F__
template <class Vector>
[[gnu::always_inline]] inline Vector load_first(const void* source, int64_t count, Vector fill) {
  std::memcpy(&fill, source, count * (sizeof fill / kLanes));
  return fill;
}

template <class Vector>
[[gnu::always_inline]] inline void store_first(void* destination, int64_t count, Vector vector) {
  std::memcpy(destination, &vector, count * (sizeof vector / kLanes));
}
#endif

/// Loads `count` lanes, or all if there are more, and takes the rest from `fill`. So tails use the vector formula.
template <class Vector = Floats>
[[gnu::always_inline]] inline Vector load_some(const void* source, int64_t count, Vector fill = Vector{}) {
  if (count >= kLanes) [[likely]] {
    return load<Vector>(source);
  }
  return count > 0 ? load_first(source, count, fill) : fill;
}

template <class Vector>
[[gnu::always_inline]] inline void store_some(void* destination, int64_t count, Vector vector) {
  if (count >= kLanes) [[likely]] {
    store(destination, vector);
  } else if (count > 0) {
    store_first(destination, count, vector);
  }
}

/// 0, 1, 2 and so on.
inline Ints lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>{});
}

#ifndef __AVX2__
inline Shorts multiply_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
  const auto u = as<Shorts>(unsigned_bytes);
  const auto s = as<Shorts>(signed_bytes);
  return (u & 0xFF) * as<Shorts>(as<SignedShorts>(s << 8) >> 8) + (u >> 8) * as<Shorts>(as<SignedShorts>(s) >> 8);
}
#endif

inline Floats abs(Floats x) { return as<Floats>(as<Words>(x) & 0x7FFFFFFF); }

/// Adding this to a float below 2^22 rounds it to the nearest integer, which is left in the low bits.
constexpr float kRounder = 0x1.8p23F;

inline Floats round(Floats x) { return (x + kRounder) - kRounder; }

/// The nearest bf16, in the upper half of each word. The lower half is of no use.
inline Words round_to_bf16(Floats x) {
  const auto bits = as<Words>(x);
  const Words rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  return (abs(x) <= kInfinity ? rounded : bits | 0x400000);  // Rounding could turn a NaN into 0.
}

#ifdef PLAIT_BF16_DOT
inline Halves to_bf16(Floats x) {
  return as<Halves>(_mm512_maskz_extracti64x4_epi64(0xF, as<__m512i>(pack_bf16(x, x)), 0));
}
#else
inline Halves to_bf16(Floats x) { return upper_halves(round_to_bf16(x)); }
#endif
inline Floats from_bf16(Halves halves) { return as<Floats>(widen(halves) << 16); }

/// Rounds to the nearest integer from -(top + 1) to top. NaN gives the lowest.
inline Floats to_level(Floats x, float top = 127) { return round(min(x > -top - 1 ? x : splat(-top - 1), splat(top))); }

/// Packs two vectors as bf16 into one register. `low_bf16` and `high_bf16` each recover one in a single instruction.
inline Words join_bf16(Floats low, Floats high) {
  return round_to_bf16(low) >> 16 | (round_to_bf16(high) & 0xFFFF0000);
}
inline Floats low_bf16(Words pair) { return as<Floats>(pair << 16); }
inline Floats high_bf16(Words pair) { return as<Floats>(pair & 0xFFFF0000); }

/// `load_some` from any float type.
inline Floats load_as_floats(const void* source, DType dtype, int64_t count) {
  if (dtype == DType::f32) return load_some(source, count);
  const auto halves = load_some<Halves>(source, count);
  return dtype == DType::bf16 ? from_bf16(halves) : from_f16(halves);
}

template <auto source_lane, class Vector>
[[gnu::always_inline]] inline Vector shuffle(Vector a, Vector b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, source_lane(kLane)...);
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

/// Combines all lanes, in a fixed order.
template <int kDistance = kLanes / 2, class Combine>
[[gnu::always_inline]] inline float reduce(Floats x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return reduce<kDistance / 2>(combine(x, shuffle<[](int lane) { return lane ^ kDistance; }>(x, x)), combine);
  }
}

inline float sum_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

inline float max_lane(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

/// The largest magnitude in some vectors, or NaN if any value is not finite.
class AbsMax {
 public:
  void add(Floats x) {
    peaks_ = max(peaks_, abs(x));
    nan_check_ += x * 0.0F;
  }
  float largest() const { return max_lane(peaks_) + sum_lanes(nan_check_); }

 private:
  Floats peaks_{};
  Floats nan_check_{};
};

using Square = std::array<Floats, kLanes>;

/// a₀, b₀, a₁, b₁ and so on, from the first halves of `a` and `b` or from the second.
template <int kHalf, class Vector>
[[gnu::always_inline]] inline Vector interleave(Vector a, Vector b) {
  constexpr int kCount = sizeof a / sizeof a[0];
  return shuffle<[](int lane) { return kHalf * kCount / 2 + lane / 2 + lane % 2 * kCount; }>(a, b);
}

/// The even lanes of `a` and then of `b`, or the odd ones.
template <int kParity>
[[gnu::always_inline]] inline Floats deinterleave(Floats a, Floats b) {
  return shuffle<[](int lane) { return 2 * lane + kParity; }>(a, b);
}

/// Lane i combines all lanes of vector i, in a fixed order. Shuffles within four lanes are the cheap ones, and go
/// first.
template <int kCount = kLanes, class Combine>
[[gnu::always_inline]] inline Floats reduce_each(Square vectors, Combine combine) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    // Each result has the even items of two vectors, or the odd ones. An item is a lane within each four, or four
    // lanes.
    const auto items = []<int kParity>(Floats a, Floats b) {
      return shuffle<[](int lane) {
        if (2 * kCount >= kLanes) return lane / 4 * 4 + lane % 2 * 2 + kParity + lane / 2 % 2 * kLanes;
        return (lane / 4 * 2 + kParity) * 4 + lane % 4;
      }>(a, b);
    };
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      const auto [a, b] = std::pair(vectors[2 * i], vectors[2 * i + 1]);
      vectors[i] = combine(items.template operator()<0>(a, b), items.template operator()<1>(a, b));
    }
    return reduce_each<kCount / 2>(vectors, combine);
  }
}

/// Interleaving the two halves of the rows log₂(lanes) times is a transpose.
[[gnu::always_inline]] inline Square transpose(Square rows) {
#pragma GCC unroll 4
  for (int width = 1; width < kLanes; width *= 2) {
    Square next;
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = interleave<1>(rows[i], rows[i + kLanes / 2]);
    }
    rows = next;
  }
  return rows;
}

/// Transposes the square whose rows `row(i)` gives, and calls `use(i, column)`, all in registers.
template <class GetRow, class Use>
[[gnu::always_inline]] inline void transpose(const GetRow& row, const Use& use) {
  Square square;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = row(i);
  square = transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) use(i, square[i]);
}

}  // namespace plait::cpu::PLAIT_ISA
