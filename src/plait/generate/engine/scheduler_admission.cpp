// Which sequences hold pages: how the scheduler admits those that wait, and preempts those that run.

#include <algorithm>

#include "plait/generate/engine/scheduler.h"
#include "plait/generate/engine/step_writer.h"

namespace plait {

/// The free pages, less those that the prompts under way have yet to take.
int64_t Scheduler::unclaimed_pages() const {
  int64_t pages = cache_.available_pages();
  if (!has_several_classes_) return pages;  // With one class, a prompt is done before the next is admitted.
  for (const Entry& entry : running_) {
    const Branch& branch = entry.branch();
    if (branch.paused) continue;
    pages -= cache_.pages_to_reach(branch.cache, entry.job->known_inputs(branch));
  }
  return pages;
}

bool Scheduler::fits_whole(const Job& job) const {
  return job.max_pages(std::ssize(job.branches), cache_.layout()) <= cache_.available_pages();
}

/// Preempts samples that fill the cache, to free a few pages for a small request even though it is younger.
void Scheduler::preempt_for_small_requests() {
  const int64_t few_pages = cache_.layout().most_pages(4 * cache_.layout().page_tokens);
  const auto has_spare_sample = [&] {
    return running_.size() > 1 && running_.back().job == running_[running_.size() - 2].job &&
           !running_.back().job->beams;
  };
  for (const Queue& queue : queues_) {
    if (queue.running > 0 || queue.waiting.empty()) continue;
    const Job& job = *queue.waiting.front().job;
    if (job.forked || job.max_pages(std::ssize(job.branches), cache_.layout()) > few_pages) continue;
    while (!fits_whole(job) && has_spare_sample()) preempt_youngest();
  }
}

/// The queue with the oldest sequence that may start, if that sequence is older than `running_[position]`.
Scheduler::Queue* Scheduler::next_to_admit(size_t position) {
  const auto oldest =
      std::ranges::min_element(admitting_, {}, [](Queue* queue) { return queue->waiting.front().age(); });
  if (oldest == admitting_.end()) return nullptr;
  return position == running_.size() || (*oldest)->waiting.front().age() < running_[position].age() ? *oldest : nullptr;
}

/// Gives a waiting sequence its cached prefix, and returns whether it may have pages for its other tokens.
bool Scheduler::find_pages(const Entry& entry, size_t position, bool follows_sibling) {
  const Job& job = *entry.job;
  Branch& branch = entry.branch();
  // The oldest request must advance, for which all of its beams must run.
  const bool must_start = &job == oldest_ && (job.beams || !follows_sibling);
  // So that no class starves, its first request may overtake those that wait for pages, if the whole request fits in
  // the free pages.
  const bool may_pass = queues_[job.size_class].running == 0 && fits_whole(job);
  if (short_of_pages_ && !must_start && !may_pass) return false;

  int64_t needed = follows_sibling ? 0 : cache_.layout().source_pages(std::ssize(job.source));
  if (!branch.paused) {
    job.match_regime(branch, cache_);
    // The token before the next one has to be computed, for its logits.
    cache_.reuse_prefix(branch.cache, std::span(branch.tokens).first(job.next_index(branch) - 1),
                        job.prompt_length - 1);
    needed += cache_.pages_to_reach(branch.cache, job.known_inputs(branch));
  }
  if (must_start) {
    while (needed > cache_.available_pages() && position < running_.size()) preempt_youngest();
    return needed <= cache_.available_pages();
  }
  // Leave each running sequence a page of tokens to grow into, or the new one would soon be preempted.
  return may_pass || needed + std::ssize(running_) * cache_.layout().count(StateKind::tokens) <= unclaimed_pages();
}

/// Moves the front of `queue` to `running_[position]`, if the step and the cache have room for it.
bool Scheduler::admit(Queue& queue, size_t position) {
  Job& job = *queue.waiting.front().job;
  Branch& branch = queue.waiting.front().branch();
  if (!budget_.check_room(job.size_class)) return false;
  if (const Job* suspect = running_suspect(); suspect != nullptr && suspect != &job) return false;
  allocating_ = &job;
  job.reserve(branch, cache_);
  allocating_ = nullptr;
  const bool follows_sibling = position > 0 && running_[position - 1].job.get() == &job;
  queue.lacked_pages = !find_pages(queue.waiting.front(), position, follows_sibling);
  if (queue.lacked_pages) {
    release(branch);
    short_of_pages_ = true;
    budget_.close(job.size_class);
    return false;
  }

  if (follows_sibling) {
    cache_.fork(running_[position - 1].branch().source, branch.source);
  } else if (!job.source.empty()) {
    cache_.add_source(branch.source, std::ssize(job.source));
    write_source(step_, job, branch, cache_.layout());
  }
  stats_.reused_tokens += branch.cache.length;
  if (!job.cached_tokens) job.cached_tokens = branch.cache.length;
  branch.running = true;
  running_.insert(running_.begin() + static_cast<ptrdiff_t>(position), std::move(queue.waiting.front()));
  queue.waiting.pop_front();
  ++queue.running;
  if (queue.waiting.empty()) std::erase(admitting_, &queue);
  return true;
}

void Scheduler::release(Branch& branch) {
  cache_.release(branch.cache);
  cache_.release(branch.source);
  speculator_.release(branch);
  branch.running = false;
}

void Scheduler::preempt_youngest() {
  release(running_.back().branch());
  Queue& queue = queues_[running_.back().job->size_class];
  queue.waiting.push_front(std::move(running_.back()));
  running_.pop_back();
  --queue.running;
  std::erase(admitting_, &queue);
  short_of_pages_ = true;
  ++stats_.preemptions;
}

}  // namespace plait
