#pragma once

#include "plait/generate/engine/speculation/drafter.h"

namespace plait {

/// Drafts with a smaller model that has the target's tokens. It reads a prompt only once its guesses are wanted, so it
/// never delays a first token.
class DraftModel : public Drafter {
 public:
  DraftModel(Model draft, const Model& target, const GeneratorOptions& options);

 private:
  bool catch_up(const Proposal& proposal, bool wants_guess, DraftSequence& draft) override;

  double size_ratio_;    // Of its layers to the target's.
  int64_t step_tokens_;  // The most that it reads between two of the target's steps.
};

}  // namespace plait
