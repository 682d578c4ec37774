#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "plait/core/dtype.h"
#include "plait/core/reduce_op.h"

namespace plait {

/// out = (sources[0] op sources[1] op ...) / divisor, from left to right. 16-bit floats are combined in f32 and rounded
/// once, to the same bits on every instruction set. `avg` is a sum. `out` may be one of the sources.
struct CombineArgs {
  std::span<const std::byte* const> sources;
  std::byte* out = nullptr;
  int64_t count = 0;
  DType dtype = DType::f32;
  ReduceOp op = ReduceOp::sum;
  int divisor = 1;
};

}  // namespace plait
