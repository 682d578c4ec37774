#pragma once

#include <optional>
#include <vector>

#include "plait/generate/cache/kv_cache.h"
#include "plait/generate/result.h"
#include "plait/generate/search/constraint.h"
#include "plait/generate/search/guesses.h"

namespace plait {

/// Where a sequence's tokens were in a step.
struct StepRows {
  int64_t first_row;
  int64_t first_position;
};

/// One sequence of a request: a sample, or a beam. The first branch computes the prompt, and the others then fork from
/// it.
struct Branch {
  TokenIds tokens;               // The prompt, the output so far, and during a step, guesses at what comes next.
  std::vector<float> log_probs;  // Of the output so far.
  std::vector<TopLogprobs> top_logprobs;
  std::optional<Constraint> constraint;
  Guesses guesses;
  std::optional<StepRows> last_rows;  // If it was in the last step.
  PageTable cache;
  PageTable source;  // Cross-attention's keys and values, which all of a request's branches share.
  std::optional<FinishReason> finish_reason;
  bool may_guess = true;
  bool running = false;  // Only a running branch may hold pages.
  bool paused = false;   // A beam with nothing to compute until the search advances.
};

}  // namespace plait
