#pragma once

#include <vector>

#include "plait/backend/interface/device_collectives.h"
#include "plait/comm/collective/call_layout.h"

namespace plait::comm {

/// One rank's part in a collective, in the operations that GPUs have. What would move nothing is left out.
std::vector<DeviceTransfer> transfers_for(const CallLayout& layout, int rank, int ranks);

}  // namespace plait::comm
