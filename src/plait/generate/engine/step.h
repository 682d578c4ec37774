#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "plait/backend/operands.h"

namespace plait {

void clear_all(auto&... lists) { (lists.clear(), ...); }

/// As `DeviceGroup`.
struct GroupTables {
  std::vector<int32_t> slots;
  std::vector<int32_t> block_table;
};

/// Tokens that go through a stack together, packed without padding.
struct TokenBatch {
  // For each token:
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> token_types;  // If the model has them.
  std::vector<int32_t> roles;        // -1 for none.
  std::vector<int32_t> regimes;      // As in DeviceBatch, as are the adapters.
  std::vector<int32_t> adapters;

  std::vector<BatchedSequence> sequences;
  /// The same rows, grouped by source. Neighbours with the same source, such as beams, form one sequence.
  std::vector<BatchedSequence> sources;
  std::vector<GroupTables> groups;

  void clear() {
    clear_all(tokens, positions, token_types, roles, regimes, adapters, sequences, sources);
    for (GroupTables& group : groups) clear_all(group.slots, group.block_table);
  }
};

/// One pass through the model, as plain data.
struct Step {
  std::vector<PageCopy> copies;  // Copied first, in order.

  /// Sources to encode. The encoder's own state lasts for one block, in one group of scratch pages numbered from 0.
  TokenBatch encoder;
  TokenBatch decoder;

  // For each token to be chosen or scored:
  std::vector<int32_t> output_rows;
  std::vector<Selection> selections;

  std::vector<ScoreEdit> edits;

  // For a draft's steps, which are never broadcast:
  int64_t vocabulary = 0;            // If not 0, only the tokens below this get logits.
  std::vector<int32_t> hidden_rows;  // As in DeviceBatch.

  int64_t tokens() const { return std::ssize(encoder.tokens) + std::ssize(decoder.tokens); }
  bool has_masks() const {
    return std::ranges::any_of(selections, [](const Selection& each) { return each.mask != Selection::kNoMask; });
  }
  int32_t choices() const {
    return selections.empty() ? 0 : selections.back().first_choice + selections.back().choices();
  }

  /// Keeps the memory, so that a step like the last one allocates nothing.
  void clear() { clear_all(copies, encoder, decoder, output_rows, selections, edits, hidden_rows); }
};

}  // namespace plait
