#include "plait/generate/job.h"

#include <algorithm>
#include <numeric>

namespace plait {

Result Job::result() const {
  Result result;
  const TokenIds& first = branches.front().tokens;
  result.prompt_tokens.assign(first.begin(), first.begin() + prompt_length);
  for (const Branch& branch : branches) {
    Sequence& sequence = result.sequences.emplace_back();
    if (!branch.log_probs.empty()) {
      sequence.tokens.assign(branch.tokens.begin() + prompt_length, branch.tokens.begin() + next_index(branch));
    }
    sequence.log_probs = branch.log_probs;
    sequence.score = std::accumulate(branch.log_probs.begin(), branch.log_probs.end(), 0.0);
    sequence.finish_reason = branch.finish_reason.value_or(FinishReason::cancelled);
  }
  std::ranges::stable_sort(result.sequences, std::greater(), &Sequence::score);
  static_cast<Sequence&>(result) = result.sequences.front();
  return result;
}

}  // namespace plait
