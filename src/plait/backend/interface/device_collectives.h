#pragma once

namespace plait {

struct DeviceCollectives {};

}  // namespace plait
