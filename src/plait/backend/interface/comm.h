#pragma once

#include "plait/backend/interface/kernel.h"
#include "plait/backend/reduction.h"

namespace plait {

/// The arithmetic and copies of collectives, which run on the calling thread.
struct CommRoutines {
  Kernel<void(const CombineArgs&)> combine{"combine", Device::cpu};
  /// Writes to memory, past the caches, where the CPU can.
  Kernel<void(std::span<std::byte> to, const std::byte* from)> copy_non_temporal{"copy_non_temporal", Device::cpu};
};

}  // namespace plait
