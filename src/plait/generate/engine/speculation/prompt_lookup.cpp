#include "plait/generate/engine/speculation/prompt_lookup.h"

#include <algorithm>

namespace plait {
namespace {

struct NgramMatch {
  int64_t matched = 0;  // How many of the sequence's last tokens occurred.
  std::span<const int32_t> continuation;
};

/// The longest match in `source` or in `sequence` itself, and of several, the last.
NgramMatch find_ngram_match(std::span<const int32_t> sequence, std::span<const int32_t> source) {
  constexpr size_t kLongestMatch = 16;  // Longer matches predict no better, and cost more to find.
  const auto tail = sequence.last(std::min(sequence.size(), kLongestMatch));
  NgramMatch best;
  for (const auto text : {source, sequence}) {
    for (size_t end = 1; end < text.size(); ++end) {
      if (text[end - 1] != tail.back()) continue;
      const auto before = text.first(end);
      const int64_t matched =
          std::mismatch(tail.rbegin(), tail.rend(), before.rbegin(), before.rend()).first - tail.rbegin();
      if (matched >= best.matched) best = {matched, text.subspan(end)};
    }
  }
  return best;
}

/// A first estimate that a match of this length goes on: 1/4 for one token, and 4/5 for twelve.
double confidence_of(int64_t matched) { return static_cast<double>(matched) / static_cast<double>(matched + 3); }

}  // namespace

void PromptLookup::propose(GuessPlan& plan) {
  for (const Proposal& proposal : plan.proposals()) {
    const int64_t most = std::min(proposal.most, proposal.options().prompt_lookup_num_tokens.value_or(0));
    if (most == 0 || proposal.is_fixed) continue;
    const auto [matched, continuation] = find_ngram_match(proposal.branch().tokens, proposal.job->source);
    proposal.guesses().restart(GuessSource::lookup);
    for (int64_t i = 0; i < std::min(most, std::ssize(continuation)); ++i)
      proposal.guesses().add(continuation[i], confidence_of(matched + i));
  }
}

}  // namespace plait
