#pragma once

#include <algorithm>

#include "plait/backend/cpu/kernels/matmul/float_formats.h"

namespace plait::cpu::PLAIT_ISA {

/// The operands of the microkernel for floats: a few rows times a few panels. Matmul and both of attention's products
/// are made of tiles.
template <class Format>
struct Tile {
  const typename Format::InputBlock* x;  // [blocks][rows]
  int64_t rows;
  const typename Format::Block* weights;  // [panels][blocks]
  int64_t blocks;
  int64_t padding = 0;  // The inputs at the end of the last block that are zeros, and may be skipped.
  int64_t panels = 1;
  int64_t panel_stride = 0;  // In blocks.
  float* sums;               // [rows][panels * kPanel]
  int64_t sums_stride;
  bool resume = false;  // Carry on from `sums`, which gives the bits of one unbroken sum.

  /// Weights to prefetch while multiplying: as many bytes as the tile reads, divided by `prefetch_divisor`. Tiles that
  /// reuse one panel share the prefetching of the next, which keeps memory and arithmetic busy at the same time.
  const void* upcoming;
  int64_t prefetch_divisor = 1;
};

constexpr int kMaxPanels = 4;

/// A tile with few rows leaves registers for more panels, and a core reads several streams faster than one.
template <class Format>
constexpr int64_t max_panels(int64_t rows) {
  return std::min<int64_t>(kMaxPanels, Format::kMaxRows / rows);
}

/// sums[r][n] = Σₖ x[r][k]·weights[k][n], in order of k.
template <class Format>
void multiply(const Tile<Format>& tile);

}  // namespace plait::cpu::PLAIT_ISA
