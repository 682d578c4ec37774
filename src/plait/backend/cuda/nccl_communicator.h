#pragma once

#include "plait/backend/interface/device_collectives.h"

namespace plait::cuda {

// As in DeviceCollectives:
bool nccl_can_reduce(DType dtype, ReduceOp op);
DeviceCommunicator::Id make_nccl_id();
std::unique_ptr<DeviceCommunicator> connect_nccl(const DeviceCommunicator::Id& id, int rank, int ranks);

}  // namespace plait::cuda
