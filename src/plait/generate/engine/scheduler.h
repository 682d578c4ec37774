#pragma once

#include <array>
#include <deque>
#include <exception>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "plait/generate/cache/kv_cache.h"
#include "plait/generate/engine/job.h"
#include "plait/generate/engine/prefill_pacer.h"
#include "plait/generate/engine/speculation/speculator.h"
#include "plait/generate/engine/step.h"
#include "plait/generate/engine/step_budget.h"
#include "plait/generate/engine/step_masks.h"
#include "plait/generate/generator.h"

namespace plait {

/// Continuous batching. The scheduler decides what each step holds, and touches no tensors.
///
/// Requests of one size class go in order of arrival. Each class that has work is guaranteed an equal share of a step,
/// so a request with many samples or a long prompt does not hold up a small one. The unused part of a share goes to the
/// oldest requests.
///
/// When pages run out, the youngest sequences are preempted and recomputed later, so the oldest always advances. Beams
/// are sequences like any other, and need not share a step.
class Scheduler {
 public:
  struct Limits {
    int64_t sequences;  // In one step.
    int64_t tokens;
  };

  Scheduler(KvCache cache, Limits limits);

  bool idle() const { return running_.empty() && oldest_waiting() == nullptr; }
  GeneratorStats stats() const;

  Speculator& speculator() { return speculator_; }

  void add(std::shared_ptr<Job> job);

  /// The next step, which is never empty unless the scheduler is idle. While any sequence is decoding, it holds at most
  /// about `paced_tokens`.
  const Step& schedule(int64_t paced_tokens = PrefillPacer::kUnlimited);
  /// The masks of the scheduled step.
  StepMasks& masks() { return masks_; }

  /// Counts the step's right guesses. It is apart from `update`, so that a caller who has a result finds them counted.
  void count_accepted(std::span<const Choice> choices);
  /// Takes the outcome of the scheduled step: the choices of its selections.
  void update(std::span<const Choice> choices);

  /// Ends the jobs whose callers have cancelled them, or with `all`, every job.
  void drop_cancelled(bool all = false);

  /// Recovers from a step that threw, failing no job but the one that caused it. If the step held several, they all
  /// start again from their tokens so far, one by one, until the failure recurs and shows which.
  void isolate(const std::exception_ptr& failure);
  /// Fails all the jobs of a step that threw.
  void fail_running(const std::exception_ptr& failure);

 private:
  struct Entry {
    std::shared_ptr<Job> job;
    int32_t index;

    Branch& branch() const { return job->branches[index]; }
    bool over() const { return job->ended || branch().finish_reason; }
    std::pair<int64_t, int32_t> age() const { return {job->arrival, index}; }
  };

  /// The requests of one size class.
  struct Queue {
    std::deque<Entry> waiting;  // Oldest first, and all younger than the class's running sequences.
    int64_t running = 0;        // As counted for the step being filled.
    bool lacked_pages = false;  // At the last attempt to admit a sequence.

    bool has_work() const { return running > 0 || !waiting.empty(); }
  };

  const Entry* oldest_waiting() const;
  int64_t uncomputed_tokens(const Entry& entry) const;
  void begin_step();
  void reserve_class_shares();
  void fill_step();
  void speculate();
  int64_t append_guesses(const Entry& entry);
  bool place(size_t position);
  void fork(const Entry& entry);
  void release_finished();

  // In scheduler_admission.cpp:
  int64_t unclaimed_pages() const;
  bool fits_whole(const Job& job) const;
  void preempt_for_small_requests();
  Queue* next_to_admit(size_t position);
  bool find_pages(const Entry& entry, size_t position, bool follows_sibling);
  bool admit(Queue& queue, size_t position);
  void release(Branch& branch);
  void preempt_youngest();

  // In scheduler_failures.cpp:
  Job* running_suspect() const;
  Job* find_culprit() const;

  KvCache cache_;
  Limits limits_;
  Speculator speculator_;
  int64_t arrivals_ = 0;
  std::vector<Entry> running_;  // Oldest first. Only these hold pages.
  std::array<Queue, kSizeClasses> queues_;

  // For the step being filled:
  int64_t step_tokens_ = 0;
  StepBudget budget_;
  Job* allocating_ = nullptr;  // While a waiting job is being given its memory.
  std::vector<Queue*> admitting_;
  bool has_several_classes_ = false;
  bool short_of_pages_ = false;
  const Job* oldest_ = nullptr;
  Step step_;
  StepMasks masks_;
  std::vector<Entry> selection_owners_;  // The sequence that each of the step's selections is for.

  GeneratorStats stats_;
};

}  // namespace plait
