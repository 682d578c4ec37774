#pragma once

#include "plait/generate/engine/speculation/proposer.h"

namespace plait {

/// Proposes what followed an earlier occurrence of a sequence's last tokens, in its source or in itself.
class PromptLookup : public Proposer {
 public:
  void propose(GuessPlan& plan) override;
};

}  // namespace plait
