#pragma once

#include <sys/resource.h>

#include <chrono>
#include <cstdint>
#include <thread>
#include <utility>

namespace plait {

/// A worker that loses its core in the middle of a task holds up its whole team for a time slice. So one that finds
/// another thread competing for its core works in short bursts, and between them gives the core up itself.
class CoreSharing {
 public:
  /// Whether the worker should take no further task before it has called `rest`.
  bool is_rest_due() const { return is_shared_ && Clock::now() - burst_start_ > kBurst; }

  /// To be called between jobs.
  void rest() {
    if (is_rest_due()) {
      std::this_thread::sleep_for(kBurst);
      burst_start_ = Clock::now();
    }
    const Clock::time_point now = Clock::now();
    const Clock::duration elapsed = now - period_start_;
    if (elapsed < (is_shared_ ? kSharedPeriod : kTrialPeriod)) return;
    // Resting hides the competition, so a shared period is followed by a trial.
    const Usage before = std::exchange(usage_, Usage::now());
    is_shared_ = !is_shared_ && before.preemptions >= 0 && usage_.preemptions > before.preemptions + 1 &&
                 4 * (usage_.running - before.running) < 3 * elapsed;
    period_start_ = now;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::microseconds kBurst{400};
  static constexpr std::chrono::milliseconds kTrialPeriod{20};
  static constexpr std::chrono::milliseconds kSharedPeriod{200};

  struct Usage {
    std::chrono::microseconds running{};
    int64_t preemptions = -1;

    static Usage now() {
      rusage own{};
      getrusage(RUSAGE_THREAD, &own);
      return {std::chrono::seconds(own.ru_utime.tv_sec + own.ru_stime.tv_sec) +
                  std::chrono::microseconds(own.ru_utime.tv_usec + own.ru_stime.tv_usec),
              own.ru_nivcsw};
    }
  };

  bool is_shared_ = false;
  Clock::time_point period_start_ = Clock::now();
  Clock::time_point burst_start_;
  Usage usage_;
};

}  // namespace plait
