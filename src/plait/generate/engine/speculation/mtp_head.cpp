#include "plait/generate/engine/speculation/mtp_head.h"

namespace plait {

bool MtpHead::catch_up(const Proposal& proposal, bool /*wants_guess*/, DraftSequence& draft) {
  const Branch& branch = proposal.branch();
  if (!branch.last_rows) return false;
  const auto [first_row, first_position] = *branch.last_rows;
  const auto next_tokens = std::span(branch.tokens).subspan(1);
  if (draft.tokens.empty()) resume(draft, next_tokens.first(first_position), *proposal.job);
  for (int64_t position = first_position; position < branch.cache.length; ++position) {
    draft.tokens.push_back(next_tokens[position]);
    step_.hidden_rows.push_back(static_cast<int32_t>(first_row + position - first_position));
  }
  return true;
}

}  // namespace plait
