// Choosing the scales of int8 and int4 weights. Each lane works on its own output.

#include "plait/backend/cpu/kernels/integer_formats.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

/// The smallest scale that keeps the bounds of integer_formats.h.
Floats int8_scale(const DenseBlock& dense, int half) {
  Floats peak{};
  Pair<Floats> squares{};
  for (int k = 0; k < kBlock; ++k) {
    const Floats weight = dense[k][half];
    peak = max(peak, abs(weight));
    squares[k % 2] = fma(weight, weight, squares[k % 2]);
  }
  const Floats least = max(peak / kLargestByte, square_root(max(squares[0], squares[1])) / kLargestNorm);
  // Rounding to bf16 takes off at most one part in 256. The last term is NaN if any weight is not finite.
  return as<Floats>(round_to_bf16((least + kSmallestScale) * (1 + 0x1p-8F) + 0.0F * (squares[0] + squares[1])));
}

/// Tries several ways to spread the weights over the levels, fits a scale to each, and keeps the closest fit.
Floats int4_scale(const DenseBlock& dense, int half) {
  Floats extreme = splat(kSmallestScale);
  Floats squares{};
  for (const Pair<Floats>& weights : dense) {
    extreme = abs(weights[half]) > abs(extreme) ? weights[half] : extreme;
    squares = fma(weights[half], weights[half], squares);
  }
  Floats best_scale = extreme / -8.0F;
  Floats best_fit{};
  // Levels run from -8 to 7, so the scale takes whichever sign puts the extreme weight at the longer end.
  for (const float extreme_level : {-7.0F, -7.3F, -7.6F, -7.9F, -8.2F, -8.5F, -8.8F}) {
    const Floats inverse_scale = extreme_level / extreme;
    Floats level_by_weight{};
    Floats level_by_level{};
    for (const Pair<Floats>& weights : dense) {
      const Floats level = Int4Format::nearest_level(weights[half], inverse_scale);
      level_by_weight = fma(level, weights[half], level_by_weight);
      level_by_level = fma(level, level, level_by_level);
    }
    const Floats scale = level_by_weight / level_by_level;
    const Floats fit = scale * level_by_weight;  // The squared error is `squares` less this.
    best_scale = fit > best_fit ? scale : best_scale;
    best_fit = fit > best_fit ? fit : best_fit;
  }
  return as<Floats>(round_to_bf16(best_scale + 0.0F * squares));
}

}  // namespace

void Int8Format::encode(Block& block, const DenseBlock& dense) {
  const Pair<Floats> scale{int8_scale(dense, 0), int8_scale(dense, 1)};
  block.scales = join_bf16(scale[0], scale[1]);
  for (int step = 0; step < kSteps; ++step) {
    block.levels[step] = {stored_levels(dense, step, 0, scale[0]), stored_levels(dense, step, 1, scale[1])};
  }
}

void Int4Format::encode(Block& block, const DenseBlock& dense) {
  const Pair<Floats> scale{int4_scale(dense, 0), int4_scale(dense, 1)};
  block.scales = join_bf16(scale[0], scale[1]);
  for (int step = 0; step < kSteps; ++step) {
    block.levels[step] = stored_levels(dense, step, 0, scale[0]) | stored_levels(dense, step, 1, scale[1]) << 4;
  }
}

}  // namespace plait::cpu::PLAIT_ISA
