#pragma once

#include "plait/backend/operands.h"

namespace plait::cuda {

/// One matrix instruction multiplies this many rows of x, by a tile of this many rows of weights.
constexpr int kTileRows = 8;
constexpr int kTileOutputs = 16;

/// How a matrix divides into tiles. If it is gated, a tile has 8 rows of the gate, and then the same rows of `up`.
struct TileShape {
  explicit TileShape(const PackedMatrix& matrix)
      : outputs(static_cast<int>(matrix.outputs)), inputs(static_cast<int>(matrix.inputs)), gated(matrix.gated) {}

  constexpr int outputs_each() const { return gated ? kTileOutputs / 2 : kTileOutputs; }
  constexpr int tiles() const { return gated ? (outputs + 7) / 8 : (outputs + 15) / 16; }
  /// The last tile may reach past the outputs.
  constexpr int output_of(int tile, int row) const { return tile * outputs_each() + (gated ? row % 8 : row); }
  constexpr bool is_up(int row) const { return gated && row >= 8; }
  /// The row in `rows_of`.
  constexpr int plain_row(int tile, int row) const {
    return std::min(output_of(tile, row), outputs - 1) + (is_up(row) ? outputs : 0);
  }

  int outputs;
  int inputs;
  bool gated;
};

}  // namespace plait::cuda
