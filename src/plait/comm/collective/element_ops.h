#pragma once

// Copying and reducing the elements of a call.

#include <cstring>

#include "plait/backend/backend.h"
#include "plait/comm/collective/traits.h"

namespace plait::comm {

/// Below this size, copying into staging memory is quicker than waiting for zero-copy readers to finish.
constexpr int64_t kMinZeroCopyBytes = 2048;

/// From this size, a block is staged past the caches. Between cores that share no cache, as on AMD's servers, a line is
/// three times as quick to fetch from memory as from the other core.
constexpr int64_t kMinNonTemporalStagingBytes = kMiB;
/// From this size, a block would not stay in the caches, so reading its destination into them first is wasted.
constexpr int64_t kMinNonTemporalOutputBytes = 8 * kMiB;

/// The source and the destination must be disjoint or identical.
inline void copy(std::span<std::byte> to, const std::byte* from, bool non_temporal = false) {
  if (to.empty() || to.data() == from) return;
  if (non_temporal) return host_backend().copy_non_temporal(to, from);
  std::memcpy(to.data(), from, to.size());
}

/// An average is divided by `ranks` once all ranks have contributed. For a partial reduction, pass 1.
inline void combine(std::span<std::byte> to, std::span<const std::byte* const> sources, const Signature& call,
                    int ranks) {
  static const HostBackend& cpu = host_backend();
  cpu.combine({.sources = sources,
               .out = to.data(),
               .count = std::ssize(to) / (bit_width(call.dtype) / 8),
               .dtype = call.dtype,
               .op = call.op,
               .divisor = call.op == ReduceOp::avg ? ranks : 1});
}

}  // namespace plait::comm
