#pragma once

#include <span>
#include <vector>

#include "plait/generate/engine/job.h"
#include "plait/generate/engine/speculation/step_costs.h"

namespace plait {

/// A running sequence, as proposers see it.
struct Proposal {
  Job* job;
  int32_t index;
  int64_t most;           // The guesses that it has room for: none while its prompt is being read.
  bool is_fixed = false;  // Its guesses are verified whatever they cost.

  Branch& branch() const { return job->branches[index]; }
  Guesses& guesses() const { return branch().guesses; }
  const GenerateOptions& options() const { return job->search.value().options(); }
};

/// The guesses for one step. It keeps those with which the step is expected to yield the most tokens a second.
class GuessPlan {
 public:
  explicit GuessPlan(const StepCosts& costs) : costs_(costs) {}

  /// Begins a step that holds so many rows without any guess.
  void start(int64_t rows);
  void add(Proposal proposal) { proposals_.push_back(proposal); }
  std::span<Proposal> proposals() { return proposals_; }

  double plain_seconds() const { return costs_.plain_seconds(); }

  /// Whether drafting further tokens for these sequences is expected to pay, if each costs this share of a plain step.
  /// They must be in the plan's order.
  bool is_worth_drafting(std::span<Proposal* const> drafting, double cost);
  /// Notes time that went into guessing, as a share of a plain step.
  void spend(double cost) { spent_ += cost; }

  /// Sets how many of each sequence's guesses the step is to verify.
  void choose();

 private:
  struct Candidate {
    double chance;
    Proposal* owner;
  };

  struct Outlook {
    double tokens_per_step;  // Per plain step's time.
    int64_t guesses;         // The likeliest so many candidates give that.
  };

  void list_candidates();
  Outlook best_outlook(double spent);

  const StepCosts& costs_;
  int64_t plain_rows_ = 0;
  int64_t fixed_rows_ = 0;
  double spent_ = 0;
  std::vector<Proposal> proposals_;
  std::vector<Candidate> candidates_;
};

}  // namespace plait
