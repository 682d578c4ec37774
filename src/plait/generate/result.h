#pragma once

#include <cstdint>
#include <vector>

#include "plait/generate/options.h"

namespace plait {

enum class FinishReason : uint8_t { stop, length, cancelled };

/// One continuation of a prompt.
struct Sequence {
  /// Only the new tokens, with the final EOS if there was one.
  TokenIds tokens;
  /// Each token's log-probability under the model, or after processing if `renormalize_logits` is set.
  std::vector<float> log_probs;
  /// Their sum.
  double score = 0;
  FinishReason finish_reason = FinishReason::length;
};

/// The best sequence, and with it all `num_return_sequences`, best first.
struct Result : Sequence {
  std::vector<Sequence> sequences;
  TokenIds prompt_tokens;
};

}  // namespace plait
