#include "plait/generate/scheduler.h"

#include <algorithm>

#include "plait/core/integers.h"

namespace plait {
namespace {

void finish(Job& job) {
  job.ended = true;
  job.mailbox->finish(job.result());
}

void fail(Job& job, std::exception_ptr failure) {
  job.ended = true;
  job.mailbox->fail(std::move(failure));
}

/// Claims all the memory that a branch will need, so that nothing is allocated per token.
void reserve(const Job& job, Job::Branch& branch, int64_t page_tokens) {
  branch.tokens.reserve(job.max_length());
  branch.log_probs.reserve(job.max_length() - job.prompt_length);
  branch.cache.pages.reserve(ceil_div(job.max_length(), page_tokens));
  job.mailbox->reserve(job.max_length() - job.prompt_length);
}

}  // namespace

void Scheduler::add(std::shared_ptr<Job> job) { waiting_.push_back({std::move(job), 0}); }

const Step& Scheduler::schedule() {
  step_.clear();
  choosers_.clear();
  const int64_t preemptions = stats_.preemptions;
  for (size_t rank = 0; std::cmp_less(rank, limits_.sequences) && std::ssize(step_.tokens) < limits_.tokens; ++rank) {
    if (rank == running_.size() && (stats_.preemptions > preemptions || !admit_next())) break;
    if (!place(rank)) break;
  }
  ++stats_.steps;
  stats_.computed_tokens += std::ssize(step_.tokens);
  stats_.peak_kv_bytes = cache_.peak_held_pages() * limits_.page_bytes;
  return step_;
}

bool Scheduler::admit_next() {
  if (waiting_.empty()) return false;
  const Job& job = *waiting_.front().job;
  Job::Branch& branch = waiting_.front().branch();
  reserve(job, branch, cache_.page_tokens());
  // The token before the next one has to be computed, for its logits.
  cache_.reuse_prefix(branch.cache, std::span(branch.tokens).first(job.next_index(branch) - 1));
  const int64_t needed = ceil_div(job.known_inputs(branch), cache_.page_tokens()) - std::ssize(branch.cache.pages);
  // Leave the others a page each to grow into, or this one would soon be preempted.
  if (needed + std::ssize(running_) > cache_.available_pages()) {
    cache_.truncate(branch.cache, 0);
    return false;
  }
  stats_.reused_tokens += branch.cache.length;
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

/// Adds to the step as much as fits of the sequence with this rank by age.
bool Scheduler::place(size_t rank) {
  const Entry& entry = running_[rank];
  Job::Branch& branch = entry.branch();
  const int64_t first = branch.cache.length;
  const int64_t end = std::min(entry.job->known_inputs(branch), first + limits_.tokens - std::ssize(step_.tokens));
  while (!cache_.extend(branch.cache, std::span(branch.tokens).first(end), step_.copies)) {
    if (rank + 1 == running_.size()) return false;
    preempt_youngest();
  }
  append_inputs(entry, first);
  append_outputs(entry, first);
  return true;
}

void Scheduler::preempt_youngest() {
  cache_.truncate(running_.back().branch().cache, 0);
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  ++stats_.preemptions;
}

void Scheduler::append_inputs(const Entry& entry, int64_t first) {
  const Job::Branch& branch = entry.branch();
  const auto page_tokens = static_cast<int32_t>(cache_.page_tokens());
  step_.sequences.push_back({.first_query = static_cast<int32_t>(step_.tokens.size()),
                             .queries = static_cast<int32_t>(branch.cache.length - first),
                             .length = static_cast<int32_t>(branch.cache.length),
                             .first_page = static_cast<int32_t>(step_.block_table.size())});
  for (const int32_t page : branch.cache.pages) step_.block_table.push_back(page);
  for (auto position = static_cast<int32_t>(first); position < branch.cache.length; ++position) {
    step_.tokens.push_back(branch.tokens[position]);
    step_.positions.push_back(position);
    step_.slots.push_back(branch.cache.pages[position / page_tokens] * page_tokens + position % page_tokens);
  }
}

void Scheduler::append_outputs(const Entry& entry, int64_t first) {
  const Job& job = *entry.job;
  const Job::Branch& branch = entry.branch();
  const auto append = [&](int64_t position, const Selection& selection, int32_t index) {
    step_.output_rows.push_back(step_.sequences.back().first_query + static_cast<int32_t>(position - first));
    step_.selections.push_back(selection);
    choosers_.push_back({entry.job, index});
  };
  for (int64_t position = job.next_index(branch) - 1; position < branch.cache.length; ++position) {
    if (!job.search) {
      append(position, {.rule = Selection::Rule::given, .given_token = branch.tokens[position + 1]}, entry.index);
      continue;
    }
    // Every branch draws its first token from the end of the prompt.
    const auto end = branch.log_probs.empty() ? static_cast<int32_t>(job.branches.size()) : entry.index + 1;
    const Selection processed = job.search->process(branch.tokens, step_.edits);
    for (int32_t index = entry.index; index < end; ++index) {
      append(position, job.search->with_draw(processed, index, position + 1), index);
    }
  }
}

void Scheduler::update(std::span<const Choice> choices) {
  for (size_t i = 0; i < choices.size(); ++i) {
    const Entry& entry = choosers_[i];
    if (entry.job->ended) continue;
    if (entry.index == 0 && entry.branch().log_probs.empty()) fork(entry);
    record(entry, choices[i]);
  }
  choosers_.clear();
  sweep();
}

void Scheduler::fork(const Entry& entry) {
  Job& job = *entry.job;
  auto place = std::ranges::find(running_, entry.job, &Entry::job);
  for (int32_t index = 1; std::cmp_less(index, job.branches.size()); ++index) {
    Job::Branch& branch = job.branches[index];
    reserve(job, branch, cache_.page_tokens());
    branch.tokens = entry.branch().tokens;
    cache_.fork(entry.branch().cache, branch.cache);
    place = running_.insert(place + 1, {entry.job, index});
  }
}

void Scheduler::record(const Entry& entry, Choice choice) {
  Job& job = *entry.job;
  Job::Branch& branch = entry.branch();
  if (choice.token == Choice::kAllBanned) {
    return fail(job, std::make_exception_ptr(InvalidArgument("the options ban every token of the vocabulary")));
  }
  if (choice.token == Choice::kNotFinite) {
    cache_.forget_prefixes();
    return fail(job, std::make_exception_ptr(Error(
                         "the model's scores are not finite: its weights hold NaN or infinity, or it overflows f16")));
  }
  branch.log_probs.push_back(choice.log_prob);
  if (job.search) {
    branch.tokens.push_back(choice.token);
    branch.finish_reason = job.search->finish_reason(branch.tokens);
  } else if (job.next_index(branch) == job.max_length()) {
    branch.finish_reason = FinishReason::length;
  }
  if (std::ranges::all_of(job.branches, [](const Job::Branch& each) { return each.finish_reason.has_value(); })) {
    finish(job);
  } else if (job.search && job.branches.size() == 1) {
    job.mailbox->post(choice.token);
  }
}

void Scheduler::sweep() {
  for (const Entry& entry : running_) {
    if (entry.over()) cache_.truncate(entry.branch().cache, 0);
  }
  std::erase_if(running_, [](const Entry& entry) { return entry.over(); });
  // A job can fail while some of its branches wait. As the oldest that wait, they are at the front.
  while (!waiting_.empty() && waiting_.front().over()) waiting_.pop_front();
}

void Scheduler::drop_cancelled(bool all) {
  const auto drop = [&](const Entry& entry) {
    if (!entry.job->ended && (all || entry.job->mailbox->cancelled())) finish(*entry.job);
  };
  std::ranges::for_each(running_, drop);
  std::ranges::for_each(waiting_, drop);
  std::erase_if(waiting_, [](const Entry& entry) { return entry.over(); });
  sweep();
}

void Scheduler::fail_running(const std::exception_ptr& failure) {
  cache_.forget_prefixes();
  // With none running, it was the first in line that could not start.
  if (running_.empty() && !waiting_.empty()) fail(*waiting_.front().job, failure);
  for (const Entry& entry : running_) {
    if (!entry.job->ended) fail(*entry.job, failure);
  }
  sweep();
}

}  // namespace plait
