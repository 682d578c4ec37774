#pragma once

#include "plait/generate/engine/speculation/drafter.h"

namespace plait {

/// Drafts with a checkpoint's own layer for multi-token prediction. From the target's hidden state at one position and
/// the token at the next, it predicts the token after that. For further guesses, it takes its own hidden state.
///
/// The target's hidden states last for one step, so it reads them after every step. Where the target found a prefix in
/// its cache and this one has not, it goes on without those tokens.
class MtpHead : public Drafter {
 public:
  MtpHead(Model head, const Model& target, Runner& target_runner, const GeneratorOptions& options)
      : Drafter(std::move(head), target, options), target_runner_(target_runner) {
    target_runner.keep_all_rows();
  }

 private:
  bool catch_up(const Proposal& proposal, bool wants_guess, DraftSequence& draft) override;
  TensorView target_hidden() const override { return target_runner_.hidden(); }

  const Runner& target_runner_;
};

}  // namespace plait
