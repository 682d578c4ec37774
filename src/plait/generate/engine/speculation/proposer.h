#pragma once

#include "plait/generate/engine/speculation/guess_plan.h"

namespace plait {

/// Guesses how sequences go on. A step verifies each guess by choosing that token itself, exactly as it would without
/// any, so a proposer can change only how soon tokens come.
class Proposer {
 public:
  Proposer() = default;
  Proposer(const Proposer&) = delete;
  Proposer& operator=(const Proposer&) = delete;
  virtual ~Proposer() = default;

  /// Is called before each step, and adds to the guesses of those of the plan's sequences that it can improve.
  virtual void propose(GuessPlan& plan) = 0;
  /// Drops what it keeps for a sequence that has ended, or has lost its pages.
  virtual void release(const Branch& /*branch*/) {}
};

}  // namespace plait
