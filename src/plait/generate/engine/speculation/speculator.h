#pragma once

#include <memory>
#include <vector>

#include "plait/generate/cache/state_layout.h"
#include "plait/generate/engine/speculation/proposer.h"
#include "plait/generate/engine/step.h"

namespace plait {

/// Decides what each step guesses. It asks a grammar first, then prompt lookup, and then any draft.
class Speculator {
 public:
  Speculator();

  void add_proposer(std::unique_ptr<Proposer> proposer) { proposers_.push_back(std::move(proposer)); }

  /// Begins a step that holds so many rows without any guess.
  void start(int64_t rows) { plan_.start(rows); }
  /// Lists a running sequence, if it is one that can be guessed. `room` is the most guesses that the step could hold.
  void add(Job& job, int32_t index, int64_t room, const StateLayout& layout);
  /// Sets the `guesses` of the listed sequences.
  void propose();

  /// Learns from the time that a step took.
  void record(const Step& step, double seconds);
  void release(Branch& branch);

 private:
  std::unique_ptr<StepCosts> costs_ = std::make_unique<StepCosts>();  // It stays put when this object moves.
  GuessPlan plan_{*costs_};
  std::vector<std::unique_ptr<Proposer>> proposers_;
};

}  // namespace plait
