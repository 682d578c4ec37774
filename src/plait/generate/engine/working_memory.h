#pragma once

#include "plait/generate/generator.h"
#include "plait/generate/models/network.h"

namespace plait {

/// The memory to set aside, beside the weights and the cache, for what steps allocate as they run. `network` is one
/// rank's share.
int64_t working_bytes(Network& network, const GeneratorOptions& options, const Backend& backend, int64_t ranks);

}  // namespace plait
