#include "plait/generate/engine/scheduler.h"

#include <algorithm>

#include "plait/core/integers.h"
#include "plait/generate/engine/step_writer.h"

namespace plait {

Scheduler::Scheduler(KvCache cache, Limits limits) : cache_(std::move(cache)), limits_(limits) {
  admitting_.reserve(kSizeClasses);
  step_.encoder.groups.resize(1);
  step_.decoder.groups.resize(cache_.layout().groups.size());
}

void Scheduler::add(std::shared_ptr<Job> job) {
  const int64_t tokens = std::ssize(job->source) + std::ssize(job->branches.front().tokens);
  job->arrival = arrivals_++;
  job->size_class = size_class(std::ssize(job->branches), ceil_div(tokens, limits_.tokens));
  Queue& queue = queues_[job->size_class];
  queue.waiting.push_back({std::move(job), 0});
}

GeneratorStats Scheduler::stats() const {
  GeneratorStats stats = stats_;
  stats.peak_kv_bytes = cache_.peak_held_pages() * cache_.layout().page_bytes;
  stats.kv_bytes = cache_.held_pages() * cache_.layout().page_bytes;
  stats.running_sequences = std::ssize(running_);
  for (const Queue& queue : queues_) stats.waiting_sequences += std::ssize(queue.waiting);
  return stats;
}

const Scheduler::Entry* Scheduler::oldest_waiting() const {
  const Entry* first = nullptr;
  for (const Queue& queue : queues_) {
    if (queue.waiting.empty()) continue;
    if (first == nullptr || queue.waiting.front().age() < first->age()) first = &queue.waiting.front();
  }
  return first;
}

/// The most tokens that a sequence could add to a step, guesses included.
int64_t Scheduler::uncomputed_tokens(const Entry& entry) const {
  const Job& job = *entry.job;
  const Branch& branch = entry.branch();
  return job.known_inputs(branch) - branch.cache.length + branch.guesses.to_verify +
         (branch.running ? 0 : std::ssize(job.source));
}

const Step& Scheduler::schedule(int64_t paced_tokens) {
  clear_all(step_, masks_, selection_owners_);
  const bool decodes =
      std::ranges::any_of(running_, [](const Entry& entry) { return entry.job->search && entry.job->forked; });
  const int64_t least = std::ssize(running_) + PrefillPacer::kLeastPromptTokens;
  step_tokens_ = decodes ? std::min(limits_.tokens, std::max(paced_tokens, least)) : limits_.tokens;
  speculate();
  begin_step();
  if (has_several_classes_) {
    preempt_for_small_requests();
    reserve_class_shares();
  }
  fill_step();
  if (step_.tokens() == 0) {  // The whole step was reserved for requests that found no pages.
    begin_step();
    fill_step();
  }
  ++stats_.steps;
  stats_.computed_tokens += step_.tokens();
  return step_;
}

void Scheduler::begin_step() {
  budget_ = StepBudget({limits_.sequences, step_tokens_});
  short_of_pages_ = false;
  admitting_.clear();
  for (Queue& queue : queues_) {
    queue.running = 0;
    if (!queue.waiting.empty()) admitting_.push_back(&queue);
  }
  for (const Entry& entry : running_) ++queues_[entry.job->size_class].running;
  has_several_classes_ = std::ranges::count_if(queues_, &Queue::has_work) > 1;
  const Entry* oldest = oldest_waiting();
  if (!running_.empty() && (oldest == nullptr || running_.front().age() < oldest->age())) oldest = &running_.front();
  oldest_ = oldest == nullptr ? nullptr : oldest->job.get();
}

/// Reserves an equal share of the step for each class, or as much of that share as the class can use.
void Scheduler::reserve_class_shares() {
  const int64_t classes = std::ranges::count_if(queues_, &Queue::has_work);
  int64_t turn = stats_.steps;  // The classes take turns at the larger shares.
  for (int size_class = 0; size_class < kSizeClasses; ++size_class) {
    const Queue& queue = queues_[size_class];
    if (!queue.has_work()) continue;
    const int64_t part = turn++ % classes;
    const StepLoad most{share(limits_.sequences, classes, part).size(), share(step_tokens_, classes, part).size()};
    StepLoad wanted;
    const auto has_room = [&] { return wanted.sequences < most.sequences && wanted.tokens < most.tokens; };
    const auto want = [&](const Entry& entry, int64_t tokens) {
      if (entry.branch().paused) return;
      ++wanted.sequences;
      wanted.tokens = std::min(wanted.tokens + tokens, most.tokens);
    };
    for (auto entry = running_.begin(); entry != running_.end() && has_room(); ++entry) {
      if (entry->job->size_class == size_class) want(*entry, uncomputed_tokens(*entry));
    }
    for (auto entry = queue.waiting.begin(); entry != queue.waiting.end() && has_room(); ++entry) {
      want(*entry, queue.lacked_pages ? 1 : uncomputed_tokens(*entry));
      if (queue.lacked_pages && !entry->branch().paused) break;  // One token lets the class try for pages again.
    }
    budget_.reserve(size_class, wanted);
  }
}

/// Visits running and waiting sequences from oldest to youngest, so that a preempted sequence is never already in the
/// step.
void Scheduler::fill_step() {
  for (size_t position = 0;; ++position) {
    const int64_t tokens_before = step_.tokens();
    Queue* queue = next_to_admit(position);
    while (queue != nullptr && !admit(*queue, position)) {
      std::erase(admitting_, queue);
      queue = next_to_admit(position);
    }
    if (position == running_.size()) return;
    const Job& job = *running_[position].job;
    budget_.spend(job.size_class, {.tokens = step_.tokens() - tokens_before});
    if (running_[position].branch().paused || (queue == nullptr && !budget_.check_room(job.size_class))) continue;
    if (!place(position)) {
      short_of_pages_ = true;
      budget_.close(job.size_class);
    }
  }
}

/// Has guesses made for the running sequences that the step is likely to hold.
void Scheduler::speculate() {
  int64_t rows = 0;
  for (const Entry& entry : running_) rows += entry.job->known_inputs(entry.branch()) - entry.branch().cache.length;
  speculator_.start(std::min(rows, step_tokens_));
  const bool all_fit = std::ssize(running_) <= limits_.sequences;
  const int64_t room = all_fit ? std::min(step_tokens_ - std::ssize(running_), cache_.affordable_guesses()) : 0;
  for (const Entry& entry : running_) speculator_.add(*entry.job, entry.index, room, cache_.layout());
  speculator_.propose();
}

/// Appends to a sequence as many of its guesses as are to be verified and fit. Returns how many.
int64_t Scheduler::append_guesses(const Entry& entry) {
  Branch& branch = entry.branch();
  const int64_t wanted = std::exchange(branch.guesses.to_verify, 0);
  if (wanted == 0 || entry.job->ended || branch.cache.length + 1 != std::ssize(branch.tokens)) return 0;
  const int64_t room = std::min(budget_.room(entry.job->size_class).tokens - 1, cache_.affordable_guesses());
  const auto guesses = branch.guesses.list().first(std::clamp<int64_t>(room, 0, wanted));
  for (const Guesses::Guess& guess : guesses) branch.tokens.push_back(guess.token);
  stats_.guessed_tokens += std::ssize(guesses);
  return std::ssize(guesses);
}

/// Adds to the step as much of `running_[position]` as fits. Returns false if the cache has no pages for it.
bool Scheduler::place(size_t position) {
  const Entry& entry = running_[position];
  Job& job = *entry.job;
  Branch& branch = entry.branch();
  job.match_regime(branch, cache_);
  const int64_t guesses = append_guesses(entry);
  const int64_t first = branch.cache.length;
  const int64_t room = std::max<int64_t>(budget_.room(job.size_class).tokens, 1);
  const int64_t end = std::min(job.known_inputs(branch), std::max(first + room, job.bidirectional));
  while (!cache_.extend(branch.cache, std::span(branch.tokens).first(end), guesses, step_.copies)) {
    if (position + 1 == running_.size()) return false;
    preempt_youngest();
  }
  // Keep room for the branches that a prompt is about to fork into.
  budget_.spend(job.size_class, {.sequences = job.forked ? 1 : std::ssize(job.branches), .tokens = end - first});
  branch.last_rows = {std::ssize(step_.decoder.tokens), first};
  write_inputs(step_, job, branch, first, cache_.layout());
  write_outputs(step_, masks_, job, entry.index,
                [&](int32_t index) { selection_owners_.push_back({entry.job, index}); });
  return true;
}

void Scheduler::count_accepted(std::span<const Choice> choices) {
  const Branch* previous = nullptr;
  std::span<const int32_t> guesses;
  for (size_t i = 0; i < selection_owners_.size(); ++i) {
    const Job& job = *selection_owners_[i].job;
    const Branch& branch = selection_owners_[i].branch();
    if (!job.search || job.beams || !job.forked) continue;
    if (std::exchange(previous, &branch) != &branch) guesses = std::span(branch.tokens).subspan(job.next_index(branch));
    const bool is_right = !guesses.empty() && guesses.front() == choices[step_.selections[i].first_choice].token;
    stats_.accepted_tokens += is_right ? 1 : 0;
    guesses = guesses.subspan(is_right ? 1 : guesses.size());
  }
}

void Scheduler::update(std::span<const Choice> choices) {
  for (size_t i = 0; i < selection_owners_.size(); ++i) {
    const Entry& entry = selection_owners_[i];
    const Selection& selection = step_.selections[i];
    Job& job = *entry.job;
    if (job.ended) continue;
    job.suspect = false;
    const auto own = choices.subspan(selection.first_choice, selection.choices());
    try {
      if (!job.forked) fork(entry);
      job.record(entry.index, own.first(selection.chosen()), own.last(selection.alternatives), cache_);
    } catch (...) {
      job.fail(std::current_exception());
    }
  }
  selection_owners_.clear();
  for (const Entry& entry : running_) cache_.commit(entry.branch().cache);
  release_finished();
}

void Scheduler::fork(const Entry& entry) {
  Job& job = *entry.job;
  job.forked = true;
  auto place = std::ranges::find(running_, entry.job, &Entry::job);
  for (int32_t index = 1; std::cmp_less(index, job.branches.size()); ++index) {
    Branch& branch = job.branches[index];
    job.reserve(branch, cache_);
    branch.tokens = entry.branch().tokens;
    branch.running = true;
    cache_.fork(entry.branch().cache, branch.cache);
    cache_.fork(entry.branch().source, branch.source);
    place = running_.insert(place + 1, {entry.job, index});
  }
}

void Scheduler::release_finished() {
  for (const Entry& entry : running_) {
    if (entry.over()) release(entry.branch());
  }
  std::erase_if(running_, [](const Entry& entry) { return entry.over(); });
  // A job can end while some of its branches wait. Those are the oldest waiting in their class, so they are at the
  // front of the queue.
  for (Queue& queue : queues_) {
    while (!queue.waiting.empty() && queue.waiting.front().over()) queue.waiting.pop_front();
  }
}

void Scheduler::drop_cancelled(bool all) {
  const auto drop = [&](const Entry& entry) {
    if (!entry.job->ended && (all || entry.job->channel->cancelled())) entry.job->finish(/*cancelled=*/true);
  };
  std::ranges::for_each(running_, drop);
  for (Queue& queue : queues_) {
    std::ranges::for_each(queue.waiting, drop);
    std::erase_if(queue.waiting, [](const Entry& entry) { return entry.over(); });
  }
  release_finished();
}

}  // namespace plait
