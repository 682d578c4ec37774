#include "plait/backend/cpu/kernels/matmul/quantize.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

// A grid gives the element nearest to a weight that has been divided by its scale, and that element's level.

class EvenGrid {
 public:
  explicit EvenGrid(int offset) : offset_(static_cast<float>(offset)) {}

  ExtremeLevels extreme_levels() const { return extreme_even_levels(-offset_); }
  Floats level(Floats x) const { return to_level(x, offset_ - 1); }
  Words element(Floats x) const { return as<Words>(level(x) + (kRounder + offset_)); }

 private:
  float offset_;
};

/// For the code book of `kInt4Weights`.
class CodeGrid {
 public:
  explicit CodeGrid(const IntegerPanels& panels) : code_book_(panels.code_book), offset_(panels.offset) {}

  static ExtremeLevels extreme_levels() { return kExtremeCodeLevels; }
  // The lowest level is stored as 0, so the other bytes of each lane stay 0.
  Floats level(Floats x) const {
    return convert<Floats>(as<Ints>(look_up_bytes(code_book_, element(x) & 0xF)) - offset_);
  }

  /// This cubic passes the midpoints between codes within an eighth of a step of the midpoints between their levels.
  static Words element(Floats x) {
    const Floats u = min(max(x, splat(-45.0F)), splat(39.0F));
    const Floats slope = fma(fma(splat(-3.4578e-5F), u, splat(-1.5079e-4F)), u, splat(0.23471F));
    return as<Words>(fma(slope, u, splat(8.0286F)) + kRounder);
  }

 private:
  Words code_book_;
  int offset_;
};

/// Tries several ways to spread the weights over the levels, fits a scale to each, and keeps the closest fit. NaN if a
/// weight is not finite.
template <class Grid>
[[gnu::flatten]] Floats best_scale(const Grid& grid, const Columns& weights) {
  Floats extreme = splat(kSmallestScale);
  Floats squares{};
  for (const Floats weight : weights) {
    extreme = abs(weight) > abs(extreme) ? weight : extreme;
    squares = fma(weight, weight, squares);
  }
  Floats best{};
  Floats best_fit{};
  for (const float extreme_level : grid.extreme_levels()) {
    const Floats inverse_scale = extreme_level / extreme;
    Floats level_by_weight{};
    Floats level_by_level{};
    for (const Floats weight : weights) {
      const Floats level = grid.level(weight * inverse_scale);
      level_by_weight = fma(level, weight, level_by_weight);
      level_by_level = fma(level, level, level_by_level);
    }
    const Floats scale = level_by_weight / level_by_level;
    const Floats fit = scale * level_by_weight;  // The squared error is `squares` less this.
    best = fit > best_fit ? scale : best;
    best_fit = fit > best_fit ? fit : best_fit;
  }
  return best + 0.0F * squares;
}

/// Rounding to bf16 takes off at most one part in 256.
Floats bf16_at_least(Floats x) { return high_bf16(round_to_bf16(x * (1 + 0x1p-8F))); }

template <class Grid>
[[gnu::flatten]] void round_block(const Grid& grid, const Columns& weights, Floats scale, Words* elements) {
  const Floats inverse_scale = scale != 0 ? 1.0F / scale : Floats{};
  for (int step = 0; step < kBlock / 4; ++step) {
    elements[2 * step] = step_bytes(step, [&](int k) { return grid.element(weights[k] * inverse_scale); });
  }
}

/// Each block's scale is a byte, times the chunk's super-scale.
template <class Grid>
void quantize_with_super_scale(const Grid& grid, std::span<const DenseBlock> blocks, int half, LooseChunk& out) {
  Floats largest = splat(kSmallestScale);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const Floats scale = out.scales[i][half] = best_scale(grid, blocks[i][half]);
    largest = max(largest, abs(scale)) + 0.0F * (largest + scale);  // A NaN stays.
  }
  const Floats super_scale = out.super_scale[half] = bf16_at_least(largest / 127.0F);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const Floats scale = out.scales[i][half] = to_level(out.scales[i][half] / super_scale);
    round_block(grid, blocks[i][half], super_scale * scale, &out.elements[i * kBlock / 2 + half]);
  }
}

void quantize_to_int8(std::span<const DenseBlock> blocks, int half, LooseChunk& out) {
  for (size_t i = 0; i < blocks.size(); ++i) {
    const Floats scale = out.scales[i][half] = bf16_at_least(byte_scale(blocks[i][half], kLargestNarrowNorm, false));
    round_block(EvenGrid(128), blocks[i][half], scale, &out.elements[i * kBlock / 2 + half]);
  }
}

}  // namespace

void quantize_weights(const IntegerPanels& panels, std::span<const DenseBlock> blocks, LooseChunk& out) {
  for (int half = 0; half < 2; ++half) {
    if (panels.format == kInt8Weights) {
      quantize_to_int8(blocks, half, out);
    } else if (panels.format == kInt4Weights) {
      quantize_with_super_scale(CodeGrid(panels), blocks, half, out);
    } else if (panels.bits < 8 && panels.format == evenly_spaced_weights(panels.bits)) {
      quantize_with_super_scale(EvenGrid(panels.offset), blocks, half, out);
    } else {
      fail_unsupported_format(panels.format, Device::cpu);
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
