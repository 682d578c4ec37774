#pragma once

// The work on tokens that travel between ranks.

#include "plait/backend/interface/device_collectives.h"

namespace plait::cuda {

void gather_tokens(const GatherTokensArgs& args);
void quantize_rows(const QuantizeRowsArgs& args);

}  // namespace plait::cuda
