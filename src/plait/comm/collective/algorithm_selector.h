#pragma once

#include <array>
#include <optional>

#include "plait/comm/algorithms/algorithms.h"
#include "plait/comm/collective/traits.h"

namespace plait::comm {

/// The options that decide how data moves, checked, and in a form that ranks can compare.
struct CommSettings {
  explicit CommSettings(const Options& options);
  CommSettings() = default;

  bool operator==(const CommSettings&) const = default;

  std::array<std::optional<Algorithm>, kTraits.size()> named;
  std::optional<bool> strict;
  std::optional<int64_t> staging_bytes;
  double local_first_share = 0;
};

std::ostream& operator<<(std::ostream& out, const CommSettings& settings);

/// Chooses how a collective runs, from what all ranks know alike.
class AlgorithmSelector {
 public:
  /// The largest input that a rank may publish for OneExchange.
  static constexpr int64_t kMaxOneExchangeBytes = 32 << 10;
  /// Staging memory is this many buffers, each with room for a chunk of every slice.
  static constexpr int kStagingBuffers = 6;

  AlgorithmSelector(const CommSettings& settings, const Topology& topology);

  /// Whether the call's data is published along with its signature, with no schedule. Users know this as the "direct"
  /// path.
  bool uses_one_exchange(const Signature& call) const;
  /// Whether a call that does not use OneExchange runs as a FusedAllReduce.
  bool uses_fused_all_reduce(const Signature& call) const;
  bool may_use_kernel_copy(const Signature& call) const;
  Algorithm algorithm(const Signature& call) const;

  /// The most of each slice that one pass through a schedule moves.
  int64_t chunk_bytes() const { return chunk_bytes_; }
  int64_t staging_buffer_bytes() const { return ranks_ * chunk_bytes_; }
  /// The scratch memory that an operation needs for slices of up to this size.
  int64_t scratch_bytes(Operation operation, int64_t slice_bytes) const;
  double local_first_share() const { return settings_.local_first_share; }

 private:
  CommSettings settings_;
  int ranks_;
  bool one_host_;
  bool even_;
  int64_t chunk_bytes_;
};

}  // namespace plait::comm
