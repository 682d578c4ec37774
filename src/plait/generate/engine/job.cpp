#include "plait/generate/engine/job.h"

#include <algorithm>
#include <numeric>

#include "plait/core/error.h"

namespace plait {
namespace {

std::exception_ptr all_banned(const Job& job) {
  const bool has_grammar = job.search && job.search->matcher() != nullptr;
  return std::make_exception_ptr(InvalidArgument(has_grammar ? "the options ban every token that the grammar allows"
                                                             : "the options ban every token of the vocabulary"));
}

TopLogprobs top_logprobs_of(std::span<const Choice> alternatives) {
  TopLogprobs top;
  top.reserve(alternatives.size());
  for (const Choice choice : alternatives) {
    if (choice.token >= 0) top.push_back({choice.token, choice.log_prob});
  }
  return top;
}

Sequence sequence_of(const Job& job, int32_t index) {
  const Branch& branch = job.branches[index];
  Sequence sequence{.log_probs = branch.log_probs,
                    .score = std::accumulate(branch.log_probs.begin(), branch.log_probs.end(), 0.0),
                    .finish_reason = branch.finish_reason.value_or(FinishReason::cancelled),
                    .top_logprobs = branch.top_logprobs,
                    .index = index};
  if (!branch.log_probs.empty()) {
    sequence.tokens.assign(branch.tokens.begin() + job.prompt_length, branch.tokens.begin() + job.next_index(branch));
  }
  return sequence;
}

void extend(const Search& search, Branch& branch, int64_t index, int32_t token, KvCache& cache) {
  const bool guessed = index < std::ssize(branch.tokens) && branch.tokens[index] == token;
  if (!guessed) {
    branch.tokens.resize(index);
    branch.tokens.push_back(token);
    cache.roll_back(branch.cache, index);
  }
  branch.finish_reason = search.finish_reason(branch, index);
}

}  // namespace

int64_t Job::max_pages(int64_t sequences, const StateLayout& layout) const {
  // A sequence's last token is never cached.
  return sequences * layout.most_pages(max_length() - 1) + layout.source_pages(std::ssize(source));
}

void Job::reserve(Branch& branch, const KvCache& cache) {
  branch.tokens.reserve(max_length());
  branch.log_probs.reserve(max_length() - prompt_length);
  if (search && !beams) branch.guesses.reserve(std::min(max_length() - prompt_length, cache.layout().page_tokens));
  cache.reserve(branch.cache, max_length());
  channel->reserve(max_length() - prompt_length);
  if (beams) beams->reserve();
}

void Job::record(int32_t index, std::span<const Choice> chosen, std::span<const Choice> alternatives, KvCache& cache) {
  Branch& branch = branches[index];
  const Choice choice = chosen.front();
  const int64_t position = next_index(branch);
  if (branch.finish_reason || position > branch.cache.length) return;  // This choice follows a discarded guess.

  const TopLogprobs top_logprobs = top_logprobs_of(alternatives);
  if (!top_logprobs.empty()) branch.top_logprobs.push_back(top_logprobs);
  if (choice.token == Choice::kNotFinite) {
    cache.forget_prefixes();
    // Attention multiplies a page's later values by 0, so a wrong guess may be the cause. Without any, it will show.
    if (search && !beams && position < std::ssize(branch.tokens)) {
      branch.may_guess = false;
      branch.tokens.resize(position);
      return cache.release(branch.cache);
    }
    fail(std::make_exception_ptr(
        Error("the model's scores are not finite: its weights hold NaN or infinity, or it overflows f16")));
  } else if (beams) {
    const auto inherit = [&](const Branch& parent, Branch& child) {
      cache.release(child.cache);
      if (child.running) cache.fork(parent.cache, child.cache);
    };
    if (beams->offer(index, chosen) && !beams->advance(inherit)) finish();
  } else if (choice.token == Choice::kAllBanned) {
    fail(all_banned(*this));
  } else {
    branch.log_probs.push_back(choice.log_prob);
    if (search) {
      extend(*search, branch, position, choice.token, cache);
    } else if (position + 1 == max_length()) {
      branch.finish_reason = FinishReason::length;
    }
    if (std::ranges::all_of(branches, [](const Branch& each) { return each.finish_reason.has_value(); })) {
      finish();
    } else if (streams_all() || (search && branches.size() == 1)) {
      channel->post({index, {choice.token, choice.log_prob}, branch.finish_reason}, top_logprobs);
    }
  }
}

void Job::finish(bool cancelled) {
  Result result;
  result.prompt_tokens.assign(input().begin(), input().end());
  if (beams) {
    result.sequences = beams->sequences(cancelled);
  } else {
    for (int32_t index = 0; index < std::ssize(branches); ++index)
      result.sequences.push_back(sequence_of(*this, index));
  }
  if (result.sequences.empty()) return fail(all_banned(*this));
  std::ranges::stable_sort(result.sequences, std::greater(), &Sequence::score);
  const auto wanted = search ? search->options().num_return_sequences.value_or(1) : 1;
  result.sequences.resize(std::min(std::ssize(result.sequences), wanted));
  for (int32_t rank = 0; beams && rank < std::ssize(result.sequences); ++rank) result.sequences[rank].index = rank;
  static_cast<Sequence&>(result) = result.sequences.front();
  result.cached_tokens = cached_tokens.value_or(0);
  channel->finish(std::move(result), streams_all());
  ended = true;
}

void Job::fail(std::exception_ptr failure) {
  ended = true;
  channel->fail(std::move(failure));
}

}  // namespace plait
