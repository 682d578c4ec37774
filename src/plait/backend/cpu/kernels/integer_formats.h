#pragma once

// int8 and int4 weights. Each output has a scale per block, and so has each row of activations, which are quantised
// to int8 on the fly. Weights are stored unsigned, with an offset, since the byte instructions want one side so.
//
// Without VNNI, bytes multiply into 16-bit pairs, and widening every product would leave int8 barely faster than f32.
// So scales are chosen such that a block can be summed in 16 bits exactly, even inputs in one half of a lane and odd
// inputs in the other:
//
//   - |x| <= 127 and |x[k] + x[k + 16]| <= 128, so that no pair of products saturates;
//   - each half's norm is at most 181 for both x and w, so that |x·w| <= 181² < 2¹⁵ (Cauchy-Schwarz). Sums on the way
//     there may wrap around, harmlessly.
//
// Every instruction set keeps to these bounds, so all have the same weights and the same quality.

#include <cmath>

#include "plait/backend/cpu/kernels/float_formats.h"

namespace plait::cpu::PLAIT_ISA {

/// Rounding 16 values adds at most 2 to their norm.
constexpr float kLargestNorm = 181 - 2;
constexpr float kLargestByte = 127;
/// Keeps a block of zeros from dividing by 0, and values whose squares underflow from escaping the bound on norms.
constexpr float kSmallestScale = 1e-18F;

/// What int8 and int4 share. A stored weight is its level plus `kOffset`.
template <int kOffset>
struct IntegerFormat {
  static constexpr bool kQuantised = true;
  static constexpr int kSteps = kBlock / 4;
  // Each sum takes an integer and a float register.
  static constexpr int kMaxRows = kRegisters == 32 ? 6 : 4;

  struct Input {
    std::array<uint32_t, kSteps> bytes;
    uint32_t start;  // Sums start from -kOffset·Σx, which cancels the weights' offset.
    float scale;
  };

  /// The input that byte `byte` of step `step` stands for.
  static constexpr int input_at(int step, int byte) { return 2 * step + byte / 2 + byte % 2 * (kBlock / 2); }
  static constexpr int step_of(int input) { return input % (kBlock / 2) / 2; }
  static constexpr int byte_of(int input) { return input % 2 * 2 + input / (kBlock / 2); }

  static Words input(const Input& input, int step) { return splat(input.bytes[step]); }

#ifdef PLAIT_DOT_INSTRUCTIONS
  using Sums = Ints;
  static uint32_t start_from(int32_t even, int32_t odd) { return even + odd; }
  static Sums dot(Sums sum, Words weights, Words x) { return dot_bytes(sum, weights, x); }
  static Floats total(Sums sum) { return convert<Floats>(sum); }
#else
  using Sums = Shorts;
  static uint32_t start_from(int32_t even, int32_t odd) { return (even & 0xFFFF) | static_cast<uint32_t>(odd) << 16; }
  static Sums dot(Sums sum, Words weights, Words x) { return sum + multiply_byte_pairs(weights, x); }
  static Floats total(Sums sum) { return convert<Floats>(add_short_pairs(sum)); }
#endif

  static void prepare(Input& input, const DenseInput& x) {
    constexpr int kHalf = kBlock / 2 / kLanes;
    Floats peak{};
    Floats squares{};
    for (int i = 0; i < kHalf; ++i) {
      const Floats a = x[i];
      const Floats b = x[i + kHalf];
      peak = max(max(peak, abs(a + b)), max(abs(a), abs(b)));
      squares = fma(a, a, fma(b, b, squares));
    }
    squares = interleaved_sums<2>(squares);
    const Floats least_square_scale =
        max(peak * peak * (1 / (kLargestByte * kLargestByte)), squares * (1 / (kLargestNorm * kLargestNorm)));
    const float scale = std::sqrt(max_lane(least_square_scale)) + kSmallestScale;
    input.scale = scale + 0 * (squares[0] + squares[1]);  // NaN if any input is not finite.

    Floats levels{};
    for (int i = 0; i < kHalf; ++i) {
      const Floats a = fma(x[i], splat(1 / scale), splat(kRounder));
      const Floats b = fma(x[i + kHalf], splat(1 / scale), splat(kRounder));
      store(&input.bytes[i * kLanes / 2], convert<Halves>((as<Words>(a) & 0xFF) | as<Words>(b) << 8));
      levels += (a - kRounder) + (b - kRounder);
    }
    const auto start = convert<Ints>(interleaved_sums<2>(levels) * float{-kOffset});
    input.start = start_from(start[0], start[1]);
  }

  /// One step's four levels for half a panel, a byte each.
  static Words stored_levels(const DenseBlock& dense, int step, int half, Floats scale) {
    Words bytes{};
    for (int byte = 0; byte < 4; ++byte) {
      const Floats level = nearest_level(dense[input_at(step, byte)][half], 1.0F / scale);
      bytes |= (as<Words>(level + (kRounder + kOffset)) & 0xFF) << 8 * byte;
    }
    return bytes;
  }

  static Floats nearest_level(Floats weight, Floats inverse_scale) {
    return round(min(max(weight * inverse_scale, splat(float{-kOffset})), splat(float{kOffset - 1})));
  }

  template <class Format>
  static float dequantise(const typename Format::Block& block, int input, int output) {
    const int half = output / kLanes;
    const uint32_t bytes = Format::weights(block, step_of(input))[half][output % kLanes];
    const int level = static_cast<int>(bytes >> 8 * byte_of(input) & 0xFF) - kOffset;
    return static_cast<float>(level) * scales(block)[half][output % kLanes];
  }

  template <class Block>
  static Pair<Floats> scales(const Block& block) {
    return {low_bf16(block.scales), high_bf16(block.scales)};
  }
};

struct Int8Format : IntegerFormat<128> {
  struct Block {
    Words scales;
    std::array<Pair<Words>, kSteps> levels;
  };

  static Pair<Words> weights(const Block& block, int step) { return {block.levels[step][0], block.levels[step][1]}; }
  static float weight(const Block& block, int input, int output) {
    return dequantise<Int8Format>(block, input, output);
  }
  static void encode(Block& block, const DenseBlock& dense);
};

struct Int4Format : IntegerFormat<8> {
  struct Block {
    Words scales;
    std::array<Words, kSteps> levels;  // The panel's first half in the low nibbles, its second in the high.
  };

  static Pair<Words> weights(const Block& block, int step) {
    return {block.levels[step] & 0x0F0F0F0F, (block.levels[step] >> 4) & 0x0F0F0F0F};
  }
  static float weight(const Block& block, int input, int output) {
    return dequantise<Int4Format>(block, input, output);
  }
  static void encode(Block& block, const DenseBlock& dense);
};

template <class Visitor>
auto visit_format(DType dtype, const Visitor& visitor) {
  if (dtype == DType::int8) return visitor(Int8Format{});
  if (dtype == DType::int4) return visitor(Int4Format{});
  return visit_float_format(dtype, visitor);
}

}  // namespace plait::cpu::PLAIT_ISA
