#pragma once

#include <unordered_map>
#include <vector>

#include "plait/generate/engine/runner.h"
#include "plait/generate/engine/speculation/proposer.h"
#include "plait/generate/engine/step_masks.h"

namespace plait {

/// Proposes the tokens that a small network chooses, by each request's own rules and with its random draws.
///
/// The network has a cache of its own. Its first step reads what the target has verified since it last looked. Each
/// further step reads one guess, into a fork of the cache that is then dropped, so nothing is ever rolled back.
class Drafter : public Proposer {
 public:
  Drafter(Model draft, const Model& target, const GeneratorOptions& options);

  void propose(GuessPlan& plan) final;
  void release(const Branch& branch) final;

  int64_t weight_bytes() const { return model_.info.weight_bytes; }
  Runner& runner() { return runner_; }

 protected:
  struct DraftSequence {
    TokenIds tokens;  // What the network has read, or is about to.
    PageTable verified;
    PageTable guessing;
    int32_t output_row = 0;  // Among the last step's.
  };

  /// Appends to `draft.tokens` what the first step is to read. Returns whether that reaches the sequence's end.
  virtual bool catch_up(const Proposal& proposal, bool wants_guess, DraftSequence& draft) = 0;
  /// The hidden states that the first step's `hidden_rows` are rows of, if the network takes any.
  virtual TensorView target_hidden() const { return {}; }

  /// Starts an empty sequence from as much of `tokens` as the cache holds.
  void resume(DraftSequence& draft, std::span<const int32_t> tokens, const Job& job);

  Model model_;
  KvCache cache_;
  Step step_;

 private:
  void choose_drafting(GuessPlan& plan);
  void drop_unless_worth(GuessPlan& plan);
  void write_first_step(GuessPlan& plan);
  void write_further_step(GuessPlan& plan);
  bool write_unread(DraftSequence& draft, PageTable& table);
  void write_selection(Proposal& proposal);
  int64_t useful_vocabulary();
  void run_step(GuessPlan& plan, const TensorView& hidden);
  void drop_guessing(GuessPlan& plan);
  void start_afresh(GuessPlan& plan);
  DraftSequence& sequence_of(const Proposal& proposal);

  TensorParallelGroup alone_;
  Runner runner_{model_, alone_};
  StepMasks masks_;
  int64_t target_vocabulary_;
  double least_cost_;  // Of a step, as a share of the target's: by the weights that each reads.
  double cost_;        // The same, as measured.

  std::unordered_map<const Branch*, DraftSequence> sequences_;
  std::vector<Proposal*> drafting_;   // Those that want another guess.
  std::vector<Proposal*> selecting_;  // The owners of the step's selections.
  std::vector<PageTable*> written_;
  TokenIds recent_tokens_;
};

}  // namespace plait
