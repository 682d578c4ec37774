#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "plait/backend/operands.h"
#include "plait/generate/options.h"
#include "plait/generate/result.h"

namespace plait {

/// Greedy search or sampling for one prompt: how each next token is chosen, and when a sequence ends.
class Search {
 public:
  /// `options` are complete (see Defaults). Throws if they leave the prompt no room.
  Search(GenerateOptions options, int64_t prompt_length, int64_t max_positions);

  /// Prompt included.
  int64_t max_length() const { return max_length_; }

  /// How to choose the token after `tokens`. Appends to `edits` what the score processors do to its scores.
  Selection process(std::span<const int32_t> tokens, std::vector<ScoreEdit>& edits) const;

  /// Adds the random draw, which depends on the seed, the branch and the position alone.
  Selection with_draw(Selection selection, int32_t branch, int64_t position) const;

  /// Why the sequence ends with the last of `tokens`, if it does.
  std::optional<FinishReason> finish_reason(std::span<const int32_t> tokens) const;

 private:
  GenerateOptions options_;
  int64_t prompt_length_;
  int64_t min_length_;
  int64_t max_length_;
  uint64_t seed_;
};

}  // namespace plait
