#pragma once

#include <chrono>
#include <limits>
#include <mutex>
#include <optional>
#include <string>

#include "plait/comm/clock.h"
#include "plait/comm/group.h"
#include "plait/core/function_ref.h"
#include "plait/core/system.h"

namespace plait::comm {

/// In place of a rank: a wait that is waiting for nobody has ended.
constexpr int kNobody = -2;

/// Describes the call that a thread is in, for its waits and their error messages.
struct CallContext {
  /// Sends and receives belong to no round, so any rank's failure makes them fail.
  static constexpr int64_t kNoRound = std::numeric_limits<int64_t>::max();

  std::string_view name;
  int64_t round = kNoRound;
  bool timed = true;
  /// Overrides the communicator's timeout.
  std::optional<Seconds> timeout;
};

/// The causes that other ranks are told. Call `describe_exception` only inside a catch block.
std::string describe_exception(int rank);
std::string describe_death(int rank);

/// Every wait for another rank goes through the watchdog, so that each wait ends: with what it waited for, or with a
/// CommError that names the cause. The first failure spreads to all ranks, and is final.
///
/// A rank that fails or leaves harms only the rounds that it had not finished.
class Watchdog {
 public:
  Watchdog(Group& group, Seconds timeout);

  Seconds timeout() const { return timeout_; }
  /// Applies to the waits that start from now on.
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  /// Sets how long a wait yields its core before it sleeps. Call this before any other thread waits.
  void set_yield_time(Seconds time) { yield_time_ = time; }

  /// Waits within a round.
  template <class Ready>
  void await(const CallContext& context, int peer, const Ready& ready) {
    for (int spins = 0; !ready(); ++spins) {
      if (spins == spin_limit_) return await_in_round(context, peer, ready);
      spin_once();
    }
  }

  void await(const CallContext& context, int peer, const Transfer& transfer);

  /// Waits until `awaited` returns kNobody. Until then, `awaited` returns the rank that is being waited for, or
  /// kAnyRank. `needs` says whether the wait cannot end without a given rank.
  void await(const CallContext& context, FunctionRef<int()> awaited, FunctionRef<bool(int)> needs);

  /// Throws if this rank has left, or if a failure on this host affects the call.
  void check(const CallContext& context) {
    if (control_block_.alarm) check_failures(context);
  }

  /// Checks once for all that ends a wait, but for the timeout. `needs` is as for `await`.
  void check_peers(const CallContext& context, FunctionRef<bool(int)> needs);

  /// Like `check`, but the error says that the communicator was closed, or had failed, before the call.
  void check_before_call(const CallContext& context) {
    if (control_block_.alarm) refuse_new_call(context);
  }

  [[noreturn]] void fail(const CallContext& context, const std::string& cause);
  /// Fails the call because a network transfer to or from `peer` has failed.
  [[noreturn]] void fail_transfer(const CallContext& context, int peer);
  /// Makes every rank fail, without throwing.
  void broadcast_failure(const std::string& cause) { record(cause, /*tell_other_hosts=*/true); }
  /// Call this inside a catch block, when an exception has cut a call short.
  void broadcast_current_exception() { broadcast_failure(describe_exception(group_.rank())); }
  /// Makes every rank fail if `body` throws.
  void guard(FunctionRef<void()> body) {
    try {
      body();
    } catch (...) {
      broadcast_current_exception();
      throw;
    }
  }
  bool has_failed() const { return control_block_.failed; }

  void leave();

 private:
  void await_in_round(const CallContext& context, int peer, FunctionRef<bool()> ready);
  void check_failures(const CallContext& context);
  void refuse_new_call(const CallContext& context);
  [[noreturn]] void throw_failure(const CallContext& context, const std::string& cause);
  void record(const std::string& cause, bool tell_other_hosts);
  std::map<int, StatusReport> check_reports(const CallContext& context);
  std::vector<int> departed() const;
  void fail_if_departed_is_needed(const CallContext& context, std::span<const int> departed, int awaited,
                                  FunctionRef<bool(int)> needs);
  [[noreturn]] void time_out(const CallContext& context, int awaited, Seconds timeout);

  Group& group_;
  RankControlBlock& control_block_;
  Transport* network_;  // Null if the group is on one host.
  std::atomic<Seconds> timeout_;
  int spin_limit_;
  Seconds yield_time_ = std::chrono::milliseconds(1);
  std::mutex mutex_;
};

}  // namespace plait::comm
