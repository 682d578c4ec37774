#pragma once

#include <cstdint>
#include <vector>

#include "plait/backend/operands.h"

namespace plait {

struct PageCopy {
  int32_t source;
  int32_t destination;
};

/// One pass through the model, as plain data.
struct Step {
  std::vector<PageCopy> copies;  // Made first, in order.

  // For each token:
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> slots;

  std::vector<BatchedSequence> sequences;
  std::vector<int32_t> block_table;

  // For each token to be chosen or scored:
  std::vector<int32_t> output_rows;
  std::vector<Selection> selections;

  std::vector<ScoreEdit> edits;

  /// Keeps the memory, so that a step like the last one allocates nothing.
  void clear() {
    [](auto&... lists) { (lists.clear(), ...); }(copies, tokens, positions, slots, sequences, block_table, output_rows,
                                                 selections, edits);
  }
};

}  // namespace plait
