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
  /// Each token's log-probability under the model, or after processing with beams or `renormalize_logits`.
  std::vector<float> log_probs;
  /// Their sum, which beam search divides by its length penalty.
  double score = 0;
  FinishReason finish_reason = FinishReason::length;
};

/// The best sequence, and with it all `num_return_sequences`, best first.
struct Result : Sequence {
  std::vector<Sequence> sequences;
  TokenIds prompt_tokens;  // With an encoder, the source.
};

}  // namespace plait
