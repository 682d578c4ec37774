#pragma once

#include <deque>
#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "plait/generate/generator.h"
#include "plait/generate/job.h"
#include "plait/generate/kv_cache.h"
#include "plait/generate/step.h"

namespace plait {

/// Continuous batching, first come first served. It decides what each step holds, and touches no tensors.
///
/// When pages run out, the youngest sequences give theirs up and are recomputed later, so the oldest always advances.
/// Beams are sequences like any other, and need not share a step.
class Scheduler {
 public:
  struct Limits {
    int64_t sequences;  // In one step.
    int64_t tokens;
    int64_t page_bytes;
  };

  Scheduler(KvCache cache, Limits limits) : cache_(std::move(cache)), limits_(limits) {}

  bool idle() const { return running_.empty() && waiting_.empty(); }
  const GeneratorStats& stats() const { return stats_; }

  void add(std::shared_ptr<Job> job);

  /// The next step, which is never empty unless the scheduler is idle.
  const Step& schedule();

  /// Takes the outcome of that step, the choices of its selections.
  void update(std::span<const Choice> choices);

  /// Ends the jobs whose callers have cancelled them, or all.
  void drop_cancelled(bool all = false);

  /// Fails the jobs of a step that threw.
  void fail_running(const std::exception_ptr& failure);

 private:
  struct Entry {
    std::shared_ptr<Job> job;
    int32_t index;

    Branch& branch() const { return job->branches[index]; }
    bool over() const { return job->ended || branch().finish_reason; }
  };

  bool admit_next();
  void guess(const Entry& entry);
  bool place(size_t rank);
  void release(Branch& branch);
  void preempt_youngest();
  void fork(const Entry& entry);
  void sweep();

  KvCache cache_;
  Limits limits_;
  // Oldest first, and all that run are older than all that wait. Only those that run hold pages.
  std::vector<Entry> running_;
  std::deque<Entry> waiting_;
  Step step_;
  std::vector<Entry> choosers_;  // Whose each of the step's selections is.
  GeneratorStats stats_;
};

}  // namespace plait
