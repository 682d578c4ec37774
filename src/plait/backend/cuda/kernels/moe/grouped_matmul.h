#pragma once

#include "plait/backend/operands.h"

namespace plait::cuda {

/// A matmul with `groups` and 16-bit weights, in tiles. It suits groups of more than a few rows. It uses the first area
/// of scratch memory.
void grouped_matmul(const MatmulArgs& args);

}  // namespace plait::cuda
