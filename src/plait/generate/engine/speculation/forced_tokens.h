#pragma once

#include "plait/generate/engine/speculation/proposer.h"

namespace plait {

/// Proposes the tokens that a grammar forces. The model may yet spell that text with other tokens.
class ForcedTokens : public Proposer {
 public:
  void propose(GuessPlan& plan) override {
    for (Proposal& proposal : plan.proposals()) {
      if (proposal.most == 0) continue;
      try {
        const TokenIds forced = proposal.job->search.value().forced_tokens(proposal.branch());
        proposal.guesses().restart(GuessSource::grammar);
        for (int64_t i = 0; i < std::min(std::ssize(forced), proposal.most); ++i) proposal.guesses().add(forced[i], 1);
        proposal.is_fixed = !forced.empty();
      } catch (...) {
        proposal.job->fail(std::current_exception());
        proposal.most = 0;
      }
    }
  }
};

}  // namespace plait
