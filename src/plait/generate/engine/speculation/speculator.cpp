#include "plait/generate/engine/speculation/speculator.h"

#include <algorithm>

#include "plait/generate/engine/speculation/forced_tokens.h"
#include "plait/generate/engine/speculation/prompt_lookup.h"

namespace plait {

Speculator::Speculator() {
  add_proposer(std::make_unique<ForcedTokens>());
  add_proposer(std::make_unique<PromptLookup>());
}

void Speculator::add(Job& job, int32_t index, int64_t room, const StateLayout& layout) {
  Branch& branch = job.branches[index];
  if (!job.search || job.beams || job.ended || !branch.may_guess) return;
  branch.guesses.settle(branch.tokens);
  const int64_t length = std::ssize(branch.tokens);
  const bool decodes = job.forked && branch.cache.length + 1 == length;
  const int64_t most = std::min(layout.regimes.room(length, room), job.max_length() - 1 - length);
  plan_.add({.job = &job, .index = index, .most = decodes ? std::max<int64_t>(most, 0) : 0});
}

void Speculator::propose() {
  for (const auto& proposer : proposers_) proposer->propose(plan_);
  plan_.choose();
  for (const Proposal& proposal : plan_.proposals()) proposal.branch().last_rows.reset();
}

void Speculator::record(const Step& step, double seconds) {
  if (std::ssize(step.output_rows) == step.tokens())
    costs_->record(std::ssize(step.decoder.sequences), step.tokens(), seconds);
}

void Speculator::release(Branch& branch) {
  branch.guesses.to_verify = 0;
  branch.last_rows.reset();
  for (const auto& proposer : proposers_) proposer->release(branch);
}

}  // namespace plait
