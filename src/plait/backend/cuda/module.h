#pragma once

// The CUDA back end is a library of its own, so that the rest of Plait loads without NVIDIA's libraries.

#include <string>
#include <vector>

#include "plait/backend/backend.h"

namespace plait {
struct DeviceTables;
struct DeviceCollectives;
}  // namespace plait

namespace plait::cuda {

struct Module {
  const Backend* backend;
  /// Describes the build, as in "CUDA 13.0 for sm_80, sm_90".
  std::string (*built)();
  /// Describes each GPU. Throws if there is no driver or no GPU.
  std::vector<std::string> (*gpus)();
  const DeviceTables* tables;
  const DeviceCollectives* collectives;
};

/// The module beside this library, or the one that PLAIT_CUDA_MODULE names. Throws if it cannot be loaded.
const Module& load_module();

}  // namespace plait::cuda
