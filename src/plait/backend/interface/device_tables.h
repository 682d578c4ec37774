#pragma once

namespace plait {

struct DeviceTables {};

}  // namespace plait
