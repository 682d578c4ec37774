#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "plait/generate/kv_cache.h"
#include "plait/generate/mailbox.h"
#include "plait/generate/search/search.h"

namespace plait {

/// A request as the engine sees it.
struct Job {
  /// One of its sequences. The first computes the prompt, and the others then fork from it.
  struct Branch {
    TokenIds tokens;               // The prompt, and what follows it so far.
    std::vector<float> log_probs;  // Of what follows.
    PageTable cache;
    std::optional<FinishReason> finish_reason;
  };

  std::shared_ptr<Mailbox> mailbox;
  int64_t prompt_length = 0;
  std::optional<Search> search;  // Without one, all tokens are given, and those after the prompt are scored.
  std::vector<Branch> branches;
  bool ended = false;

  /// The most tokens that a branch can come to have.
  int64_t max_length() const { return search ? search->max_length() : std::ssize(branches.front().tokens); }

  /// The index of the token that `branch` is to choose or score next.
  int64_t next_index(const Branch& branch) const { return prompt_length + std::ssize(branch.log_probs); }

  /// How many tokens of `branch` can go through the model now. The last that is scored never needs to.
  int64_t known_inputs(const Branch& branch) const { return std::ssize(branch.tokens) - (search ? 0 : 1); }

  /// What has been generated so far. Unfinished branches count as cancelled.
  Result result() const;
};

}  // namespace plait
