#pragma once

#include "plait/core/json.h"
#include "plait/generate/models/network.h"

namespace plait {

/// RoPE's frequencies as config.json sets them, plain or scaled for longer contexts.
Rope load_rope(const Json& config, const Stack& decoder, double default_theta, Weights& weights);

}  // namespace plait
