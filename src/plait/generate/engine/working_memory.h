#pragma once

#include "plait/generate/models/network.h"

namespace plait {

/// The memory to set aside, beside the weights and the cache, for what steps of so many tokens allocate. `network` is
/// one rank's share.
int64_t working_bytes(Network& network, int64_t tokens, const Backend& backend, int64_t ranks);

}  // namespace plait
