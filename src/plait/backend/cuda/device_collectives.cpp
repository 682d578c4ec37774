#include "plait/backend/interface/device_collectives.h"

namespace plait::cuda {

extern const DeviceCollectives kDeviceCollectives{};

}  // namespace plait::cuda
