#pragma once

#include "plait/backend/cpu/kernels/integer_formats.h"
#include "plait/backend/operands.h"

namespace plait::cpu::PLAIT_ISA {

/// The layout of a packed matrix: panel after panel, each block after block. A gated matrix has the gate in the first
/// half of each panel and the matching outputs of `up` in the second.
template <class Format>
struct Panels {
  explicit Panels(const PackedMatrix& matrix)
      : width(matrix.gated ? kLanes : kPanel),
        count(ceil_div(matrix.outputs, width)),
        blocks(ceil_div(matrix.inputs, kBlock)),
        data(reinterpret_cast<typename Format::Block*>(matrix.data)) {}

  typename Format::Block* operator[](int64_t panel) const { return data + panel * blocks; }

  int64_t width;  // Outputs in a panel.
  int64_t count;
  int64_t blocks;  // In each panel.
  typename Format::Block* data;
};

}  // namespace plait::cpu::PLAIT_ISA
