#pragma once

// The tokens of one pass through a stack, as lists in the device's memory.

#include <span>

#include "plait/backend/operands.h"

namespace plait {

struct DeviceSequences {
  std::span<const BatchedSequence> sequences;
  // Upper bounds, as in AttentionArgs.
  int64_t most_queries = 0;
  int64_t longest = 0;
};

/// Where one group's state is, for each kind of group:
///
///            slots                                    block_table
///   tokens   each token's slot                        each sequence's pages
///   source   the slot of each of the encoder's tokens  each source's pages
///   slot     as `RecurrentSlots::writes`              as `RecurrentSlots::reads`
struct DeviceGroup {
  std::span<const int32_t> slots;
  std::span<const int32_t> block_table;
};

struct DeviceBatch {
  std::span<const int32_t> tokens;
  std::span<const int32_t> positions;
  std::span<const int32_t> token_types;
  std::span<const int32_t> roles;
  std::span<const int32_t> regimes;   // For each token, as in ContextRegimes. Empty if the model has only one.
  std::span<const int32_t> adapters;  // For each token, or -1. Empty if no token has one.
  DeviceSequences own;
  DeviceSequences sources;
  std::span<const DeviceGroup> groups;  // In host memory.
  /// For a stack with a `HiddenInput`: hidden states, and each token's row of them.
  TensorView hidden{};
  std::span<const int32_t> hidden_rows{};
};

/// The rows of a batch whose results are wanted, and those rows as a batch of their own.
struct OutputRows {
  std::span<const int32_t> rows;
  std::span<const int32_t> positions;
  std::span<const int32_t> regimes;
  std::span<const int32_t> adapters;
  DeviceSequences own;
};

}  // namespace plait
