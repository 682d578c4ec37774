#pragma once

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <span>

#include "plait/core/buffer.h"
#include "plait/core/integers.h"

namespace plait {

/// Spreads the pages that a large host buffer has yet to touch over NUMA nodes, so that threads on any of them read it
/// through all their memory controllers. Returns false, and changes nothing, if the user has set a policy, as numactl
/// does, or if the system has or allows none.
inline bool interleave(const Buffer& buffer, std::span<const int> nodes) {
  constexpr int kMostNodes = 1024;
  std::array<uint64_t, kMostNodes / 64> mask{};
  for (const int node : nodes) mask.at(node / 64) |= uint64_t{1} << node % 64;
  int policy = MPOL_DEFAULT;
  return buffer.size() >= kHugePage && syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) == 0 &&
         policy == MPOL_DEFAULT &&
         syscall(SYS_mbind, buffer.data(), buffer.size(), MPOL_INTERLEAVE, mask.data(), kMostNodes + 1, 0) == 0;
}

}  // namespace plait
