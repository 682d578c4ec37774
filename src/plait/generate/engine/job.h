#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "plait/generate/engine/request_channel.h"
#include "plait/generate/search/beam_search.h"
#include "plait/generate/search/branch.h"
#include "plait/generate/search/search.h"

namespace plait {

/// A request as the engine sees it.
struct Job {
  std::shared_ptr<RequestChannel> channel;
  int64_t arrival = 0;  // How many jobs came before this one.
  int size_class = 0;
  int32_t adapter = -1;  // Its index among those that run side by side.
  TokenIds source;       // For the encoder, if there is one.
  int64_t prompt_length = 0;
  int64_t bidirectional = 0;  // This many leading tokens attend to each other, and so are computed together.
  // For each token of the prompt. Later tokens take the last entry.
  TokenIds token_types;
  TokenIds roles;

  std::optional<Search> search;  // Unset for scoring: all tokens are given, and those after the prompt are scored.
  std::vector<Branch> branches;
  std::optional<BeamSearch> beams;
  int32_t scored_alternatives = 0;       // `top_logprobs`, when scoring.
  std::optional<int64_t> cached_tokens;  // Set when the job first starts.
  bool forked = false;
  bool suspect = false;  // It was in a step that failed, and has not had a token since.
  bool ended = false;

  /// The caller's tokens: the source if there is one, and otherwise the prompt.
  std::span<const int32_t> input() const {
    return source.empty() ? std::span(branches.front().tokens).first(prompt_length) : source;
  }

  /// The most tokens that a branch can come to have.
  int64_t max_length() const { return search ? search->max_length() : std::ssize(branches.front().tokens); }

  bool streams_all() const { return search && search->options().stream_sequences == true; }

  /// The index of the token that `branch` is to choose or score next.
  int64_t next_index(const Branch& branch) const { return prompt_length + std::ssize(branch.log_probs); }

  /// How many tokens of `branch` can go through the model now. When scoring, the last token is never an input.
  int64_t known_inputs(const Branch& branch) const { return std::ssize(branch.tokens) - (search ? 0 : 1); }

  /// The most pages that the source and `sequences` branches can come to hold.
  int64_t max_pages(int64_t sequences, const StateLayout& layout) const;

  /// Allocates all the memory that `branch` will need, so that nothing is allocated per token.
  void reserve(Branch& branch, const KvCache& cache);

  /// Empties the branch's cache if its length has put it in another regime. A scored text counts as one prompt.
  void match_regime(Branch& branch, KvCache& cache) const {
    cache.match_regime(branch.cache, search ? prompt_length : std::ssize(branch.tokens), std::ssize(branch.tokens));
  }

  /// Records the choices for a branch's next token, and ends the job if it is complete.
  void record(int32_t index, std::span<const Choice> chosen, std::span<const Choice> alternatives, KvCache& cache);

  /// Gives the caller what has been generated. Unfinished branches count as cancelled.
  void finish(bool cancelled = false);
  void fail(std::exception_ptr failure);
};

}  // namespace plait
