#pragma once

// Formats for float weights, and for cached keys and values. Besides the members that panels.h lists, they have
// `narrow` and `index`, with which the KV cache writes single elements.

#include "plait/backend/cpu/kernels/matmul/panels.h"

namespace plait::cpu::PLAIT_ISA {

template <class Element>
struct alignas(kCacheLine) ElementBlock : std::array<Element, size_t{kBlock} * kPanel> {};

/// The base of the formats that widen their weights and multiply in f32.
struct FmaFormat {
  static constexpr int kSteps = kBlock;
  // Two sums a row, with registers to spare for two vectors of weights and one of input.
  static constexpr int kMaxRows = kRegisters == 32 ? 12 : kLanes == 8 ? 6 : 5;

  using InputBlock = std::array<float, kBlock>;

  static void prepare(InputBlock& input, const DenseInput& x) {
#pragma GCC unroll 8
    for (int i = 0; i < kBlock / kLanes; ++i) store(&input[i * kLanes], x[i]);
  }
  static Floats input(const InputBlock& input, int step) { return splat(input[step]); }
  static Floats dot(Floats sum, Floats weights, Floats x) { return fma(weights, x, sum); }
  static int index(int input, int output) { return input * kPanel + output; }

  template <class Format>
  static void encode_in_order(typename Format::Block& block, const DenseBlock& dense) {
    for (int k = 0; k < kBlock; ++k) {
      for (int half = 0; half < 2; ++half) store(&block[index(k, half * kLanes)], Format::narrow(dense[half][k]));
    }
  }
};

struct F32Format : FmaFormat {
  using Block = ElementBlock<float>;

  static Floats narrow(Floats x) { return x; }
  static void encode(Block& block, const DenseBlock& dense) { encode_in_order<F32Format>(block, dense); }
  static void encode_two(Block& block, int input, int half, Floats first, Floats second) {
    store(&block[index(input, half * kLanes)], first);
    store(&block[index(input + 1, half * kLanes)], second);
  }
  static float weight(const Block& block, int input, int output) { return block[index(input, output)]; }
  static Pair<Floats> weights(const Block& block, int step) {
    return {load(&block[index(step, 0)]), load(&block[index(step, kLanes)])};
  }
};

struct F16Format : FmaFormat {
  using Block = ElementBlock<uint16_t>;

  static Halves narrow(Floats x) { return to_f16(x); }
  static void encode(Block& block, const DenseBlock& dense) { encode_in_order<F16Format>(block, dense); }
  static float weight(const Block& block, int input, int output) {
    return from_f16(Halves{block[index(input, output)]})[0];
  }
  static Pair<Floats> weights(const Block& block, int step) {
    return {from_f16(load<Halves>(&block[index(step, 0)])), from_f16(load<Halves>(&block[index(step, kLanes)]))};
  }
};

/// The levels of int8 keys and values. Attention applies their scales to its scores and weights.
struct Int8KvFormat : FmaFormat {
  using Block = ElementBlock<int8_t>;

  static Bytes narrow(Floats levels) { return lowest_bytes(as<Words>(levels + kRounder)); }
  static Pair<Floats> weights(const Block& block, int step) {
    return {from_bytes(&block[index(step, 0)]), from_bytes(&block[index(step, kLanes)])};
  }
};

#ifdef PLAIT_BF16_DOT

/// A lane holds one output's weights for inputs 2k and 2k + 1. Activations are rounded to bf16 too.
struct Bf16Layout {
  static constexpr int kSteps = kBlock / 2;
  static constexpr int kMaxRows = 12;

  using Block = ElementBlock<uint16_t>;
  using InputBlock = std::array<uint32_t, kSteps>;

  static int index(int input, int output) { return (input / 2 * kPanel + output) * 2 + input % 2; }
  static void encode(Block& block, const DenseBlock& dense) {
    for (int k = 0; k < kBlock; k += 2) {
      for (int half = 0; half < 2; ++half) encode_two(block, k, half, dense[half][k], dense[half][k + 1]);
    }
  }
  static void encode_two(Block& block, int input, int half, Floats first, Floats second) {
    store(&block[index(input, half * kLanes)], pair_halves(pack_bf16(first, second)));
  }
  static void prepare(InputBlock& input, const DenseInput& x) { store(input.data(), pack_bf16(x[0], x[1])); }
  static Pair<Words> weights(const Block& block, int step) {
    return {load<Words>(&block[index(2 * step, 0)]), load<Words>(&block[index(2 * step, kLanes)])};
  }
  static Words input(const InputBlock& input, int step) { return splat(input[step]); }
  static Floats dot(Floats sum, Words weights, Words x) { return dot_bf16(sum, weights, x); }
};

#else

/// A lane holds one input's weights for outputs n and n + kLanes.
struct Bf16Layout : FmaFormat {
  using Block = ElementBlock<uint16_t>;

  static int index(int input, int output) { return input * kPanel + output % kLanes * 2 + output / kLanes; }
  static void encode(Block& block, const DenseBlock& dense) {
    for (int k = 0; k < kBlock; ++k) store(&block[index(k, 0)], join_bf16(dense[0][k], dense[1][k]));
  }
  static Pair<Floats> weights(const Block& block, int step) {
    const auto both = load<Words>(&block[index(step, 0)]);
    return {low_bf16(both), high_bf16(both)};
  }
};

#endif

struct Bf16Format : Bf16Layout {
  static Halves narrow(Floats x) { return to_bf16(x); }
  static float weight(const Block& block, int input, int output) {
    return as<float>(uint32_t{block[index(input, output)]} << 16);
  }
};

template <class Visitor>
auto visit_float_format(DType dtype, const Visitor& visitor) {
  if (dtype == DType::bf16) return visitor(Bf16Format{});
  if (dtype == DType::f16) return visitor(F16Format{});
  return visitor(F32Format{});
}

/// Visits the working format: the one for operands of this type that are packed afresh in each call. It has
/// `encode_two`, which writes an even input and the next one for half a panel. The format is f32, unless the operands
/// are bf16 and the CPU has the bf16 dot instruction.
template <class Visitor>
void visit_working_format([[maybe_unused]] DType dtype, const Visitor& visitor) {
#ifdef PLAIT_BF16_DOT
  if (dtype == DType::bf16) return visitor(Bf16Format{});
#endif
  visitor(F32Format{});
}

}  // namespace plait::cpu::PLAIT_ISA
