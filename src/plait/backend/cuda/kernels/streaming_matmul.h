#pragma once

#include "plait/backend/operands.h"

namespace plait::cuda {

/// For few rows, or for groups, whose sizes only the GPU knows.
void streaming_matmul(const MatmulArgs& args);

}  // namespace plait::cuda
