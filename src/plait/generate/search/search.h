#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "plait/backend/operands.h"
#include "plait/generate/options.h"
#include "plait/generate/result.h"

namespace plait {

/// The rules of one request: how each next token is chosen, and when a sequence ends.
///
/// The prompt is what the decoder starts from. The input is what the caller gave: the source, or else that prompt.
class Search {
 public:
  /// `options` are complete (see Defaults). Throws if they leave the prompt no room.
  Search(GenerateOptions options, int64_t prompt_length, int64_t input_length, int64_t max_positions);

  const GenerateOptions& options() const { return options_; }
  int64_t prompt_length() const { return prompt_length_; }
  /// How many continuations of each beam are considered, or 0 without beams.
  int32_t candidates() const { return candidates_; }

  /// Prompt included.
  int64_t max_length() const { return max_length_; }

  /// How to choose the token after `tokens`. Appends to `edits` what the score processors do to its scores.
  Selection process(std::span<const int32_t> tokens, std::span<const int32_t> input,
                    std::vector<ScoreEdit>& edits) const;

  /// A random fraction, which depends on the seed, the branch and the position alone.
  double draw(int32_t branch, int64_t position) const;

  /// Why the sequence ends with the last of `tokens`, if it does.
  std::optional<FinishReason> finish_reason(std::span<const int32_t> tokens) const;

 private:
  GenerateOptions options_;
  int64_t prompt_length_;
  int64_t min_length_;
  int64_t max_length_;
  uint64_t seed_;
  int32_t min_kept_ = 1;
  int32_t candidates_ = 0;
};

}  // namespace plait
