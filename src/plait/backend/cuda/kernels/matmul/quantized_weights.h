#pragma once

// Quantised weights, as the streaming kernel multiplies by them. Levels are widened in registers to bf16, which holds
// them exactly, and each block's sums are scaled afterwards, in f32. So no weight is rounded.

#include "plait/backend/cuda/kernels/matmul/float_weights.h"
#include "plait/backend/cuda/kernels/matmul/quantized_layout.h"

namespace plait::cuda {

template <ElementStorage kStorage>
struct QuantizedWeights : QuantizedLayout {
  using Input = Bf16;
  using Sums = TensorCoreSums;
  static constexpr int kStepInputs = kChunkInputs;
  static constexpr int kInputPadding = 16;
  static constexpr int kBlocks = kChunkInputs / kStorage.block;
  static constexpr int kResidentBlocks = kStorage.block == 16 ? 2 : 3;

  /// The pair of levels for each byte of codes. Each lane has a copy in a bank of its own.
  struct alignas(sizeof(Quad)) Table {
    std::array<std::array<uint32_t, kWarp>, kStorage.is_code ? 256 : 1> pairs;
  };

  /// A lane's part of a record, as it was loaded.
  struct Step {
    std::array<Quad, kStorage.bits> elements;
    std::array<Quad, kBlocks / 8> scales;
    std::array<Quad, kBlocks / 8> shifts;
    std::array<uint32_t, 2> super_scales;
    std::array<uint32_t, 2> super_minima;
  };

  /// One number for each row and block of a record, dealt to the lanes as the scales are.
  struct BlockNumbers {
    /// For this lane's two rows. The whole warp must call it.
    PLAIT_DEVICE std::array<float, 2> of(int block) const {
      const int lane = thread_index() % kWarp / 4 * 4 + block % 8 / 2;
      return {shuffle(own[block / 8][block % 2 * 2], lane), shuffle(own[block / 8][block % 2 * 2 + 1], lane)};
    }

    std::array<std::array<float, 4>, kBlocks / 8> own;
  };

  using Tile = const std::byte*;

  PLAIT_DEVICE Tile tile(const std::byte* matrix, int index) const { return matrix + record_at(index, 0); }

  template <int kThreads>
  PLAIT_DEVICE void fill(Table& table) const {
    if constexpr (kStorage.is_code) {
      constexpr int kQuads = kWarp / 4;
      for (int byte = thread_index(); byte < 256; byte += kThreads) {
        const uint32_t pair = narrow_pair<Bf16>(code_book[byte % 16], code_book[byte / 16]);
        PLAIT_UNROLL
        for (int i = 0; i < kQuads; ++i)  // Neighbouring threads start in different banks.
          store_quad(&table.pairs[byte][(byte + i) % kQuads * 4], {pair, pair, pair, pair});
      }
    }
  }

  PLAIT_DEVICE void prefetch_step(Tile tile, int step) const {
    PLAIT_NO_UNROLL
    for (int at = thread_index() % kWarp * 128; at < record_bytes; at += kWarp * 128)
      prefetch(tile + step * record_bytes + at);
  }

  PLAIT_DEVICE Step load(Tile tile, int step) const {
    const std::byte* record = tile + step * record_bytes;
    const unsigned lane = thread_index() % kWarp;
    Step loaded{};
    PLAIT_UNROLL
    for (int i = 0; i < kStorage.bits; ++i)
      loaded.elements[i] = stream_quad(record + lane * sizeof(Quad) + word_at(0, 4 * i));
    PLAIT_UNROLL
    for (int i = 0; i < kBlocks / 8; ++i) {
      loaded.scales[i] = load_numbers(scale_type, record + scales_at, i * kWarp + lane);
      if (shift != Shift::none) loaded.shifts[i] = load_numbers(shift_type, record + shifts_at, i * kWarp + lane);
    }
    if (has_supers) loaded.super_scales = load_words(record + super_scales_at + lane / 4 * 8);
    if (has_supers && shift == Shift::minimum)
      loaded.super_minima = load_words(record + super_minima_at + lane / 4 * 8);
    return loaded;
  }

  /// The levels of inputs [16·index, 16·index + 16), as `multiply_add` takes them.
  static PLAIT_DEVICE Quad levels(const Step& step, const Table& table, int index) {
    Quad pairs;
    PLAIT_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = level_pair(step, table, 4 * index + i);
    return pairs;
  }

  PLAIT_DEVICE BlockNumbers scales(const Step& step) const {
    return times_supers(decoded(scale_type, step.scales), step.super_scales);
  }

  /// The weight of level 0 in each block, if the format has a shift.
  PLAIT_DEVICE BlockNumbers offsets(const Step& step, const BlockNumbers& block_scales) const {
    const bool are_minima = shift == Shift::minimum;
    BlockNumbers numbers = decoded(shift_type, step.shifts);
    if (are_minima) numbers = times_supers(numbers, step.super_minima);
    PLAIT_UNROLL
    for (int i = 0; i < kBlocks / 2; ++i) {
      const float scale = block_scales.own[i / 4][i % 4];
      float& number = numbers.own[i / 4][i % 4];
      number = are_minima ? scale * static_cast<float>(middle) + number : scale * (static_cast<float>(middle) - number);
    }
    return numbers;
  }

  template <size_t kRowTiles>
  PLAIT_DEVICE void add(std::array<Sums, kRowTiles>& sums, const Step& step, const Table& table,
                        const StagedRows<Bf16>& x) const {
    constexpr uint32_t kOnes = 0x3F803F80;
    const BlockNumbers block_scales = scales(step);
    add_blocks(sums, block_scales, x, [&](int index) { return levels(step, table, index); });
    if (shift != Shift::none)
      add_blocks(sums, offsets(step, block_scales), x, [](int) { return Quad{kOnes, kOnes, kOnes, kOnes}; });
  }

 private:
  /// sums += Σ over blocks of factor·(weights·x)
  template <size_t kRowTiles, class Weights>
  static PLAIT_DEVICE void add_blocks(std::array<Sums, kRowTiles>& sums, const BlockNumbers& factors,
                                      const StagedRows<Bf16>& x, const Weights& weights_of) {
    constexpr int kOperands = kStorage.block / 16;
    PLAIT_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const std::array<float, 2> factor = factors.of(block);
      std::array<Quad, kOperands> weights;
      PLAIT_UNROLL
      for (int i = 0; i < kOperands; ++i) weights[i] = weights_of(block * kOperands + i);
      PLAIT_UNROLL
      for (int r = 0; r < int{kRowTiles}; ++r) {
        if (!x.has_tile(r)) break;
        std::array<float, 4> products{};
        PLAIT_UNROLL
        for (int i = 0; i < kOperands; ++i) {
          const auto inputs = load_words(x.lanes_row(r) + block * kStorage.block + 16 * i + thread_index() % 4 * 4);
          multiply_add<Bf16>(products, weights[i], inputs[0], inputs[1]);
        }
        PLAIT_UNROLL
        for (int i = 0; i < 4; ++i) sums[r].values[i] += factor[i / 2] * products[i];
      }
    }
  }

  static PLAIT_DEVICE uint32_t level_pair(const Step& step, const Table& table, int pair) {
    // Moves a plane's bits of the pair to start at bit `to` of each half.
    const auto plane = [&](bool high, int to) {
      const BitPlace place = ElementStorage(kStorage).element_place(pair, 0, high);
      const uint32_t word = step.elements[place.word / 4][place.word % 4];
      return place.shift >= to ? word >> (place.shift - to) : word << (to - place.shift);
    };
    // With an integer below 128 in its low bits, this bf16 is 128 plus that integer.
    constexpr uint32_t kBase = 0x43004300;
    constexpr uint32_t kBoth = 0x10001;
    if constexpr (kStorage.is_code) {
      // A row of the table has 2^7 bytes.
      const uint32_t at = mask_and_flip(plane(false, 7), 0xFF << 7, thread_index() % kWarp * sizeof(uint32_t));
      return *reinterpret_cast<const uint32_t*>(reinterpret_cast<const std::byte*>(&table) + at);
    } else if constexpr (kStorage.bits == 8) {
      // The top bit chooses whether to subtract 128 or 256.
      return subtract_pairs(mask_and_flip(plane(false, 0), 0x7F * kBoth, kBase),
                            mask_and_flip(plane(false, 0), 0x80 * kBoth, kBase | 0x80 * kBoth));
    } else {
      uint32_t elements = mask_and_flip(plane(false, 0), 0xF * kBoth, kBase);
      if constexpr (kStorage.bits > 4)
        elements = mask_and_flip(plane(true, 4), ((1 << kStorage.bits) - 16) * kBoth, elements);
      return subtract_pairs(elements, kBase | (1 << (kStorage.bits - 1)) * kBoth);
    }
  }

  /// Four numbers, which fill as much of the result as they need.
  static PLAIT_DEVICE Quad load_numbers(StoredNumber type, const std::byte* numbers, unsigned index) {
    if (bytes_of(type) == 4) return load_quad(numbers + 16 * index);
    if (bytes_of(type) == 1) return {reinterpret_cast<const uint32_t*>(numbers)[index]};
    const auto words = load_words(numbers + 8 * index);
    return {words[0], words[1]};
  }

  static PLAIT_DEVICE BlockNumbers decoded(StoredNumber type, const std::array<Quad, kBlocks / 8>& loaded) {
    using enum StoredNumber;
    const auto as = [&](StoredNumber known) {
      BlockNumbers numbers;
      PLAIT_UNROLL
      for (int i = 0; i < kBlocks / 2; ++i) {
        const int first_byte = i % 4 * bytes_of(known);
        numbers.own[i / 4][i % 4] = value_of(known, loaded[i / 4][first_byte / 4] >> first_byte % 4 * 8);
      }
      return numbers;
    };
    return type == int8   ? as(int8)
           : type == f16  ? as(f16)
           : type == bf16 ? as(bf16)
           : type == f32  ? as(f32)
                          : as(uint8);
  }

  PLAIT_DEVICE BlockNumbers times_supers(BlockNumbers numbers, const std::array<uint32_t, 2>& supers) const {
    PLAIT_UNROLL
    for (int i = 0; i < kBlocks / 2; ++i) numbers.own[i / 4][i % 4] *= has_supers ? float_of(supers[i % 2]) : 1;
    return numbers;
  }
};

}  // namespace plait::cuda
