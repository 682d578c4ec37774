#include "plait/core/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#include "plait/core/core_sharing.h"
#include "plait/core/integers.h"
#include "plait/core/system.h"
#include "plait/core/thread_probe.h"

namespace plait {
namespace {

/// Spins, since the wait is usually under a microsecond, but lets other threads have the core if it drags on. In the
/// end it sleeps, since the system moves a thread that has lost its core only to a core that is idle.
template <class Condition>
void wait_until(const Condition& condition) {
  constexpr int kSpinsBeforeYielding = 512;
  for (int spins = 0; spins < kSpinsBeforeYielding; ++spins) {
    if (condition()) return;
    spin_once();
  }
  using namespace std::chrono_literals;
  for (const auto start = std::chrono::steady_clock::now(); !condition();) {
    std::chrono::steady_clock::now() - start < 500us ? std::this_thread::yield() : std::this_thread::sleep_for(10us);
  }
}

/// A leader posts jobs, and members join whichever job is open. A member that arrives late delays nobody.
class Team {
 public:
  explicit Team(int size) : shares_(size) {}

  int size() const { return static_cast<int>(shares_.size()); }

  void lead(int64_t count, const FunctionRef<void(int64_t)>& task) {
    for (int member = 0; member < size(); ++member) {
      const Interval indices = share(count, size(), member);
      shares_[member].next.store(indices.begin, std::memory_order_relaxed);
      shares_[member].end = indices.end;
    }
    task_ = &task;
    ++phase_;
    work(0, [] { return false; });
    ++phase_;
    wait_until([&] { return working_ == 0; });
    if (failed_.load(std::memory_order_relaxed)) {
      failed_ = false;
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

  void serve(int member) {
    CoreSharing sharing;
    for (uint64_t seen = 0; seen != kDismissed;) {
      sharing.rest();
      wait_until([&] { return phase_ != seen; });
      seen = phase_;
      if (seen % 2 == 0) continue;
      // Announce, then look again: either the leader sees us working, or we see that it has closed the job.
      ++working_;
      if (phase_ == seen) work(member, [&] { return sharing.is_rest_due(); });
      --working_;
      if (sharing.is_rest_due()) seen = 0;  // After its rest, it may join the same job again.
    }
  }

  void dismiss() { phase_ = kDismissed; }

 private:
  static constexpr uint64_t kDismissed = ~uint64_t{1};

  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  void work(int member, const auto& should_stop) {
    try {
      for (int offset = 0; offset < size(); ++offset) {
        Share& indices = shares_[(member + offset) % size()];
        while (indices.next.load(std::memory_order_relaxed) < indices.end) {
          if (should_stop()) return;
          const int64_t index = indices.next.fetch_add(1, std::memory_order_relaxed);
          if (index < indices.end) (*task_)(index);
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  alignas(kCacheLine) std::atomic<uint64_t> phase_ = 0;  // Odd while a job is open.
  const FunctionRef<void(int64_t)>* task_ = nullptr;
  std::vector<Share> shares_;
  alignas(kCacheLine) std::atomic<int> working_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

struct Role {
  Team* leads = nullptr;
  bool alone = false;
};

thread_local Role role;

class ScopedRole {
 public:
  explicit ScopedRole(Role next) : previous_(std::exchange(role, next)) {}
  ScopedRole(const ScopedRole&) = delete;
  ScopedRole& operator=(const ScopedRole&) = delete;
  ~ScopedRole() { role = previous_; }

 private:
  Role previous_;
};

// The thread that survives a fork may own an OpenMP pool whose workers did not.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { role = {.alone = true}; });

/// What is known of the threads that OpenMP keeps for this one between teams.
struct OpenMpPool {
  int size = 1;
  int limit = kMaxThreads;  // Lowered for good once there has been no room for a thread.
};

thread_local OpenMpPool openmp_pool;

/// The size of team that OpenMP can start for this thread. Results do not depend on it.
int affordable_threads(int wanted) {
  OpenMpPool& pool = openmp_pool;
  wanted = std::min(wanted, pool.limit);
  if (wanted <= pool.size) return wanted;
  const int threads = pool.size + count_affordable_threads(wanted - pool.size);
  if (threads < wanted) {
    pool.limit = threads;
    std::fprintf(stderr, "plait: working with %d of %d threads, for lack of room for more (see ulimit -v and -u)\n",
                 threads, wanted);
  }
  return threads;
}

}  // namespace

void with_threads(int threads, FunctionRef<void()> body) {
  if (role.alone || role.leads != nullptr) return body();
  threads = affordable_threads(threads);
  if (threads == 1) {
    const ScopedRole alone({.alone = true});
    return body();
  }
  openmp_pool.size = threads;  // A smaller team ends the rest.
  Team team(threads);
  std::exception_ptr failure;
  std::atomic<int> members = 1;
  const auto caller = std::this_thread::get_id();
#pragma omp parallel num_threads(threads)
  if (std::this_thread::get_id() == caller) {
    const ScopedRole leader({.leads = &team});
    try {
      body();
    } catch (...) {
      failure = std::current_exception();
    }
    team.dismiss();
  } else {
    const ScopedRole alone({.alone = true});
    team.serve(members++);
  }
  if (failure) std::rethrow_exception(failure);
}

int thread_count() {
  if (role.alone) return 1;
  return role.leads != nullptr ? role.leads->size() : default_threads();
}

void parallel_for(int64_t count, FunctionRef<void(int64_t)> task) {
  if (count <= 1 || role.alone) {
    for (int64_t index = 0; index < count; ++index) task(index);
  } else if (Team* team = role.leads) {
    const ScopedRole alone({.alone = true});
    team->lead(count, task);
  } else {
    with_threads(default_threads(), [&] { parallel_for(count, task); });
  }
}

}  // namespace plait
