#include "plait/generate/scheduler.h"

#include <algorithm>

#include "plait/core/integers.h"
#include "plait/generate/search/prompt_lookup.h"
#include "plait/generate/step_writer.h"

namespace plait {

void Scheduler::add(std::shared_ptr<Job> job) { waiting_.push_back({std::move(job), 0}); }

const Step& Scheduler::schedule() {
  step_.clear();
  choosers_.clear();
  const int64_t preemptions = stats_.preemptions;
  int64_t sequences = 0;
  for (size_t rank = 0; sequences < limits_.sequences && step_.tokens() < limits_.tokens; ++rank) {
    if (rank == running_.size() && (stats_.preemptions > preemptions || !admit_next())) break;
    if (running_[rank].branch().resting) continue;
    if (!place(rank)) break;
    // Keep room for the branches that a prompt is about to fork into.
    const Job& job = *running_[rank].job;
    sequences += job.forked ? 1 : std::ssize(job.branches);
  }
  ++stats_.steps;
  stats_.computed_tokens += step_.tokens();
  stats_.peak_kv_bytes = cache_.peak_held_pages() * limits_.page_bytes;
  return step_;
}

bool Scheduler::admit_next() {
  if (waiting_.empty()) return false;
  Job& job = *waiting_.front().job;
  Branch& branch = waiting_.front().branch();
  const int64_t page_tokens = cache_.page_tokens();
  job.reserve(branch, page_tokens);
  int64_t needed = 0;
  if (!branch.resting) {
    // The token before the next one has to be computed, for its logits.
    cache_.reuse_prefix(branch.cache, std::span(branch.tokens).first(job.next_index(branch) - 1));
    needed = ceil_div(job.known_inputs(branch), page_tokens) - std::ssize(branch.cache.pages);
  }
  const bool follows_sibling = !running_.empty() && running_.back().job.get() == &job;
  if (!follows_sibling) needed += ceil_div(std::ssize(job.source), page_tokens);
  // Leave the others a page each to grow into, or this one would soon be preempted. But its own beams wait for it.
  const bool awaited = job.beams && follows_sibling && running_.front().job.get() == &job;
  if (needed + (awaited ? 0 : std::ssize(running_)) > cache_.available_pages()) {
    release(branch);
    return false;
  }

  if (follows_sibling) {
    cache_.fork(running_.back().branch().source, branch.source);
  } else if (!job.source.empty()) {
    cache_.extend(branch.source, job.source, step_.copies);
    write_source(step_, job, branch, static_cast<int32_t>(page_tokens));
  }
  stats_.reused_tokens += branch.cache.length;
  branch.running = true;
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

/// Appends to a sequence that is decoding what prompt lookup expects next, for the step to check.
void Scheduler::guess(const Entry& entry) {
  const Job& job = *entry.job;
  Branch& branch = entry.branch();
  const int64_t length = std::ssize(branch.tokens);
  const int64_t most = job.search ? job.search->options().prompt_lookup_num_tokens.value_or(0) : 0;
  // Guesses must never be what takes a page from another sequence.
  if (most == 0 || !job.forked || branch.cache.length + 1 != length || cache_.available_pages() < 2) return;
  const auto [matched, continuation] = find_precedent(branch.tokens, job.source);
  // A wrong guess is free only while the step waits on memory. The more sequences share it, the surer one has to be.
  const int64_t worthwhile = 2 * matched - std::ssize(running_);
  const int64_t count = std::min({most, worthwhile, std::ssize(continuation), job.max_length() - 1 - length,
                                  limits_.tokens - step_.tokens() - 1, cache_.page_tokens() - 1});
  for (int64_t i = 0; i < count; ++i) branch.tokens.push_back(continuation[i]);
  stats_.guessed_tokens += std::ssize(branch.tokens) - length;
}

/// Adds to the step as much as fits of the sequence with this rank by age.
bool Scheduler::place(size_t rank) {
  const Entry& entry = running_[rank];
  const Job& job = *entry.job;
  Branch& branch = entry.branch();
  guess(entry);
  const int64_t first = branch.cache.length;
  const int64_t room = std::max<int64_t>(limits_.tokens - step_.tokens(), 1);
  const int64_t end = std::min(job.known_inputs(branch), std::max(first + room, job.bidirectional));
  while (!cache_.extend(branch.cache, std::span(branch.tokens).first(end), step_.copies)) {
    if (rank + 1 == running_.size()) return false;
    preempt_youngest();
  }
  write_inputs(step_, job, branch, first, static_cast<int32_t>(cache_.page_tokens()));
  write_outputs(step_, job, entry.index, [&](int32_t index) { choosers_.push_back({entry.job, index}); });
  return true;
}

void Scheduler::release(Branch& branch) {
  cache_.truncate(branch.cache, 0);
  cache_.truncate(branch.source, 0);
  branch.running = false;
}

void Scheduler::preempt_youngest() {
  release(running_.back().branch());
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  ++stats_.preemptions;
}

void Scheduler::update(std::span<const Choice> choices) {
  for (size_t i = 0; i < choosers_.size(); ++i) {
    const Entry& entry = choosers_[i];
    const Selection& selection = step_.selections[i];
    if (entry.job->ended) continue;
    if (!entry.job->forked) fork(entry);
    const auto own = choices.subspan(selection.first_choice, selection.choices());
    if (entry.job->record(entry.index, own, cache_)) ++stats_.accepted_tokens;
  }
  choosers_.clear();
  sweep();
}

void Scheduler::fork(const Entry& entry) {
  Job& job = *entry.job;
  job.forked = true;
  auto place = std::ranges::find(running_, entry.job, &Entry::job);
  for (int32_t index = 1; std::cmp_less(index, job.branches.size()); ++index) {
    Branch& branch = job.branches[index];
    job.reserve(branch, cache_.page_tokens());
    branch.tokens = entry.branch().tokens;
    branch.running = true;
    cache_.fork(entry.branch().cache, branch.cache);
    cache_.fork(entry.branch().source, branch.source);
    place = running_.insert(place + 1, {entry.job, index});
  }
}

void Scheduler::sweep() {
  for (const Entry& entry : running_) {
    if (entry.over()) release(entry.branch());
  }
  std::erase_if(running_, [](const Entry& entry) { return entry.over(); });
  // A job can end while some of its branches wait. As the oldest that wait, they are at the front.
  while (!waiting_.empty() && waiting_.front().over()) waiting_.pop_front();
}

void Scheduler::drop_cancelled(bool all) {
  const auto drop = [&](const Entry& entry) {
    if (!entry.job->ended && (all || entry.job->mailbox->cancelled())) entry.job->finish(/*cancelled=*/true);
  };
  std::ranges::for_each(running_, drop);
  std::ranges::for_each(waiting_, drop);
  std::erase_if(waiting_, [](const Entry& entry) { return entry.over(); });
  sweep();
}

void Scheduler::fail_running(const std::exception_ptr& failure) {
  cache_.forget_prefixes();
  // With none running, it was the first in line that could not start.
  if (running_.empty() && !waiting_.empty()) waiting_.front().job->fail(failure);
  for (const Entry& entry : running_) {
    if (!entry.job->ended) entry.job->fail(failure);
  }
  sweep();
}

}  // namespace plait
