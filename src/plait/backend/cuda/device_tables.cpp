#include "plait/backend/interface/device_tables.h"

namespace plait::cuda {

extern const DeviceTables kDeviceTables{};

}  // namespace plait::cuda
