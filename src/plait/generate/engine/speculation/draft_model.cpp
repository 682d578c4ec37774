#include "plait/generate/engine/speculation/draft_model.h"

#include <algorithm>

#include "plait/generate/engine/prefill_pacer.h"

namespace plait {

DraftModel::DraftModel(Model draft, const Model& target, const GeneratorOptions& options)
    : Drafter(std::move(draft), target, options),
      size_ratio_(static_cast<double>(model_.info.layer_weights) / static_cast<double>(target.info.layer_weights)),
      // That takes as long as the shortest piece of a prompt does in the target.
      step_tokens_(
          std::min(static_cast<int64_t>(PrefillPacer::kLeastPromptTokens / size_ratio_) + cache_.layout().page_tokens,
                   options.prefill_chunk)) {}

bool DraftModel::catch_up(const Proposal& proposal, bool wants_guess, DraftSequence& draft) {
  if (!wants_guess) return false;
  const Job& job = *proposal.job;
  const std::span<const int32_t> tokens = proposal.branch().tokens;
  cache_.match_regime(draft.verified, job.prompt_length, std::ssize(tokens));
  if (draft.verified.length == 0) resume(draft, tokens.first(tokens.size() - 1), job);

  const auto unread = tokens.subspan(draft.tokens.size());
  // Each token that is still to come gains about as much as the target needs to read one of a prompt.
  const bool can_repay =
      static_cast<double>(unread.size()) * size_ratio_ <= static_cast<double>(job.max_length() - std::ssize(tokens));
  if (!can_repay && !proposal.options().num_assistant_tokens) return false;
  if (cache_.pages_to_reach(draft.verified, std::ssize(tokens)) > cache_.available_pages()) return false;
  // However full the step, a sequence may add what one step of the target can have verified.
  const int64_t room =
      std::max(step_tokens_ - step_.tokens(), std::min(cache_.layout().page_tokens, cache_.layout().step_tokens));
  const auto read = unread.first(std::min(std::ssize(unread), room));
  draft.tokens.insert(draft.tokens.end(), read.begin(), read.end());
  return read.size() == unread.size();
}

}  // namespace plait
