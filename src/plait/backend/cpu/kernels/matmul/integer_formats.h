#pragma once

// The arithmetic of quantised weights. Activations are quantised to int8 on the fly, with a scale for each group of 16
// or 32 inputs, and a group's products are summed exactly. A step multiplies four consecutive inputs. The byte
// instructions need one unsigned operand, so a weight enters as its level plus an offset.
//
// Without a dot instruction for them, bytes multiply into 16-bit pairs, and widening every pair takes half as many
// instructions again. So where possible a group is summed in 16 bits, the first pair of each step in one half of a lane
// and the second pair in the other:
//
//   - if weights take all 8 bits, the scale of x keeps the sum of each pair within 128, so that no pair of products
//     saturates;
//   - it also keeps the norm of each half of x below 2¹⁵ divided by the norm that the weights' half can have, so that
//     |x·w| < 2¹⁵ (Cauchy-Schwarz). Sums on the way there may wrap around, harmlessly.
//
// The second bound costs no accuracy worth having while the weights' norm is at most 181, which is so for levels up to
// 45 and for Plait's own int8, whose scales are chosen for it. Other weights take wide sums. Every instruction set
// keeps to these bounds, so all have the same weights and the same quality.

#include "plait/backend/cpu/kernels/matmul/panels.h"

namespace plait::cpu::PLAIT_ISA {

constexpr float kLargestNarrowNorm = 181;
/// Two integer sums for each row take all the registers of AVX2. SSE2 needs more of them for a product.
constexpr int kMaxIntegerRows = kRegisters == 16 && kLanes == 4 ? 4 : 6;

/// One row's activations for a group of inputs.
template <int kGroup>
struct InputGroup {
  std::array<uint32_t, kGroup / 4> bytes;
  uint32_t start;  // Sums start from (kByteDotBias - offset)·Σx, which cancels the weights' offset.
  float scale;
  float sum;  // Of the activations after rounding, to multiply a minimum.
};

// The ways to sum a group. `dot` adds the products of one step, and `start_from` takes the sums that a group's first
// pairs and its second pairs are to start from.

struct WideSums {
  using Sums = Ints;
  static constexpr bool kHasStart = true;
  static Words start_from(Words first_pairs, Words second_pairs) { return first_pairs + second_pairs; }
#ifdef PLAIT_BYTE_DOT
  static Sums dot(Sums sum, Words weights, const uint32_t* x, int step) { return dot_bytes(sum, weights, x, step); }
#else
  static Sums dot(Sums sum, Words weights, const uint32_t* x, int step) {
    return sum + add_short_pairs(multiply_byte_pairs(weights, splat(x[step])));
  }
#endif
  static Floats total(Sums sum) { return convert<Floats>(sum); }
};

#ifdef PLAIT_BYTE_DOT
using NarrowSums = WideSums;
using UnsignedSums = WideSums;
#else
constexpr int kByteDotBias = 0;

struct NarrowSums {
  using Sums = Shorts;
  static constexpr bool kHasStart = true;
  static Words start_from(Words first_pairs, Words second_pairs) { return (first_pairs & 0xFFFF) | second_pairs << 16; }
  static Sums dot(Sums sum, Words weights, const uint32_t* x, int step) {
    return sum + multiply_byte_pairs(weights, splat(x[step]));
  }
  static Floats total(Sums sum) { return convert<Floats>(add_short_pairs(sum)); }
};

/// For levels that have no offset, which saves an addition in each group.
struct UnsignedSums : NarrowSums {
  static constexpr bool kHasStart = false;
};
#endif

/// A group of a panel's elements is `kGroup / 2` vectors of bytes: for each step, the panel's two halves. They are
/// stored in planes of 8, 4, 2 or 1 bits, lowest bits first, and a stored vector holds one plane of several of them.
template <int kBits, int kGroupSize, bool kIsCode = false>
struct Elements {
  static constexpr int kGroup = kGroupSize;
  static constexpr int kVectors = kGroup / 2;
  static constexpr int kStoredVectors = kVectors * kBits / 8;

  /// The levels, plus their offset, of one vector of the group.
  [[gnu::always_inline]] static Words read(const Words* stored, int vector, [[maybe_unused]] Words code_book) {
    if constexpr (kBits == 8) return stored[vector];
    Words bytes{};
    for_each_plane(vector, [&](int index, int position, int first_bit, uint32_t mask) {
      const Words all = stored[index];
      bytes |= (position >= first_bit ? all >> (position - first_bit) : all << (first_bit - position)) & mask;
    });
    return kIsCode ? look_up_bytes(code_book, bytes) : bytes;
  }

  static void write(Words* stored, const Words* elements) {
    std::array<Words, kStoredVectors> planes{};
    unrolled<kVectors>([&](int vector) {
      for_each_plane(vector, [&](int index, int position, int first_bit, uint32_t mask) {
        planes[index] |= (elements[vector] & mask) >> first_bit << position;
      });
    });
    unrolled<kStoredVectors>([&](int index) { stored[index] = planes[index]; });
  }

 private:
  /// Calls `visit(stored vector, first bit there, first bit in the element, mask of those bits in each element)`.
  template <class Visit>
  [[gnu::always_inline]] static void for_each_plane(int vector, const Visit& visit) {
    unrolled<4>([&](int plane) {
      const int width = 8 >> plane;
      if ((kBits & width) == 0) return;
      const int first_bit = kBits & -(2 * width);
      visit((kVectors * first_bit + vector * width) / 8, vector * width % 8, first_bit,
            ((1U << width) - 1) * 0x01010101U << first_bit);
    });
  }
};

}  // namespace plait::cpu::PLAIT_ISA
