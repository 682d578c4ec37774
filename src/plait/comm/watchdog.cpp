#include "plait/comm/watchdog.h"

#include <sched.h>

#include <algorithm>
#include <set>

#include "plait/comm/comm.h"
#include "plait/core/interruption.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;

// A wait spins for a few microseconds, then yields its core to any other thread, then sleeps for growing periods.
constexpr int kSpins = 400;
constexpr std::chrono::nanoseconds kFirstSleep = 50us;
constexpr std::chrono::nanoseconds kLongestPollingSleep = 2ms;
/// How often a wait checks for deaths and Ctrl-C, and for status reports from other hosts.
constexpr std::chrono::nanoseconds kLivenessPeriod = 20ms;
constexpr auto kReportCheckPeriod = 200ms;

/// Says when a period has passed again.
class PeriodicTimer {
 public:
  explicit PeriodicTimer(Seconds period) : period_(period) {}

  bool is_due(Seconds waited) {
    if (waited < last_ + period_) return false;
    last_ = waited;
    return true;
  }

 private:
  Seconds period_;
  Seconds last_{};
};

std::string closing(int rank) { return concat("rank ", rank, " has closed its communicator"); }

}  // namespace

std::string describe_exception(int rank) {
  try {
    throw;
  } catch (const std::runtime_error& error) {  // Plait's own, and the system's.
    return concat("rank ", rank, " failed: ", error.what());
  } catch (const std::bad_alloc&) {
    return concat("rank ", rank, " ran out of memory");
  } catch (...) {
    return concat("rank ", rank, " was interrupted");
  }
}

std::string describe_death(int rank) { return concat("rank ", rank, " has died, or exited early"); }

Watchdog::Watchdog(Group& group, Seconds timeout)
    : group_(group),
      control_block_(group.own_control_block()),
      network_(group.topology().one_host() ? nullptr : group.world()->network()),
      timeout_(timeout),
      spin_limit_(group.world()->oversubscribed() || network_ != nullptr ? 0 : kSpins) {}

void Watchdog::await_in_round(const CallContext& context, int peer, FunctionRef<bool()> ready) {
  await(
      context, [&] { return ready() ? kNobody : peer; },
      [&](int rank) { return rank == peer || group_.control_block(rank).finished < context.round; });
}

void Watchdog::await(const CallContext& context, int peer, const Transfer& transfer) {
  await_in_round(context, peer, [&] { return transfer.state != Transfer::State::pending; });
  if (transfer.state == Transfer::State::failed) fail_transfer(context, peer);
}

void Watchdog::await(const CallContext& context, FunctionRef<int()> awaited, FunctionRef<bool(int)> needs) {
  const bool polling = network_ != nullptr && network_->needs_polling();
  const auto poll = [&] {
    if (polling) network_->progress();
    return awaited();
  };
  if (poll() == kNobody) return;
  const Clock::time_point start = Clock::now();
  do {
    sched_yield();
    if (poll() == kNobody) return;
  } while (Clock::now() - start < yield_time_);

  FutexEvent::Waiter waiter(control_block_.event);
  PeriodicTimer liveness_timer(kLivenessPeriod);
  PeriodicTimer report_check_timer(kReportCheckPeriod);
  const Seconds timeout = context.timeout.value_or(timeout_);
  PeriodicTimer report_send_timer(timeout / 4);
  for (auto sleep_length = kFirstSleep;;
       sleep_length = std::min(sleep_length * 5 / 4, polling ? kLongestPollingSleep : kLivenessPeriod)) {
    const Seconds waited = Clock::now() - start;
    const bool checks_liveness = liveness_timer.is_due(waited);
    // Departures are read before polling, since a rank may do its part and then leave.
    const std::vector<int> departed_ranks = checks_liveness ? departed() : std::vector<int>();
    const int peer = poll();
    if (peer == kNobody) return;
    check(context);
    if (checks_liveness) {
      fail_if_departed_is_needed(context, departed_ranks, peer, needs);
      Interruption::heed();
    }
    if (report_check_timer.is_due(waited)) check_reports(context);
    if (context.timed) {
      control_block_.awaited = peer;
      control_block_.awaited_at = Clock::now().time_since_epoch().count();
      if (waited >= timeout) time_out(context, peer, timeout);
      if (network_ != nullptr && context.round != CallContext::kNoRound && report_send_timer.is_due(waited)) {
        group_.world()->announce({group_.id(), group_.rank(), context.round, peer});
      }
    }
    waiter.sleep_for(sleep_length);
  }
}

void Watchdog::check_peers(const CallContext& context, FunctionRef<bool(int)> needs) {
  const std::vector<int> departed_ranks = departed();
  check(context);
  fail_if_departed_is_needed(context, departed_ranks, group_.rank(), needs);
  check_reports(context);
}

std::vector<int> Watchdog::departed() const {
  const std::vector<int> disconnected = group_.world()->disconnected();
  std::vector<int> ranks;
  for (const int rank : group_.locals()) {
    if (group_.control_block(rank).left || std::ranges::count(disconnected, group_.world_rank(rank)) > 0)
      ranks.push_back(rank);
  }
  return ranks;
}

void Watchdog::fail_if_departed_is_needed(const CallContext& context, std::span<const int> departed, int awaited,
                                          FunctionRef<bool(int)> needs) {
  const bool alone = awaited == kAnyRank && std::ssize(departed) == group_.size() - 1;
  // Deaths are reported before closed communicators, since a death may be why the others closed theirs.
  for (const bool closed : {false, true}) {
    for (const int rank : departed) {
      if (group_.control_block(rank).left != closed || !(alone || needs(rank))) continue;
      check_reports(context);
      fail(context, closed ? closing(rank) : describe_death(rank));
    }
  }
}

void Watchdog::time_out(const CallContext& context, int awaited, Seconds timeout) {
  if (awaited == kAnyRank)
    fail(context, concat("rank ", group_.rank(), " heard from no rank within the timeout of ", timeout.count(), " s"));
  const std::map<int, StatusReport> reports = check_reports(context);
  const auto awaited_by = [&](int rank) {
    if (group_.is_local(rank)) {
      const RankControlBlock& control_block = group_.control_block(rank);
      const Seconds silence = Clock::now().time_since_epoch() - Clock::duration(control_block.awaited_at);
      return silence < std::min<Seconds>(timeout / 2, 1s) ? control_block.awaited.load() : kNobody;
    }
    const auto report = reports.find(rank);
    return report != reports.end() && report->second.round == context.round ? report->second.awaited : kNobody;
  };
  // Follow the chain of ranks that wait for each other, and name the last.
  std::set<int> seen{group_.rank(), awaited};
  int next = awaited_by(awaited);
  for (; next >= 0 && seen.insert(next).second; next = awaited_by(next)) awaited = next;
  fail(context, concat("rank ", awaited, " did not respond within the timeout of ", timeout.count(), " s",
                       next >= 0 && next != awaited ? concat("; it is waiting for rank ", next) : ""));
}

/// Throws if another host reports a failure. Otherwise returns the latest report of each rank.
std::map<int, StatusReport> Watchdog::check_reports(const CallContext& context) {
  if (network_ == nullptr) return {};
  std::map<int, StatusReport> reports = group_.world()->reports(group_.id());
  for (const auto& [rank, report] : reports) {
    if (!report.failure.empty() && report.round <= context.round) throw_failure(context, report.failure);
  }
  return reports;
}

void Watchdog::check_failures(const CallContext& context) {
  if (control_block_.failed) throw_failure(context, control_block_.failure.data());
  if (control_block_.left) fail(context, closing(group_.rank()));
  for (const int rank : group_.locals()) {
    const RankControlBlock& control_block = group_.control_block(rank);
    if (control_block.failed && control_block.finished < context.round)
      throw_failure(context, control_block.failure.data());
  }
}

void Watchdog::refuse_new_call(const CallContext& context) {
  require<CommError>(!control_block_.left, context.name, ": the communicator is closed");
  require<CommError>(!control_block_.failed, context.name,
                     ": the communicator failed earlier: ", control_block_.failure.data());
  check_failures(context);
}

void Watchdog::fail_transfer(const CallContext& context, int peer) {
  // The peer may have left because of another rank's failure, which is then the cause to report.
  check(context);
  check_reports(context);
  fail(context, concat("rank ", peer, " has died, or its connection has broken"));
}

void Watchdog::fail(const CallContext& context, const std::string& cause) {
  broadcast_failure(cause);
  throw_failure(context, cause);
}

void Watchdog::throw_failure(const CallContext& context, const std::string& cause) {
  record(cause, /*tell_other_hosts=*/false);
  plait::fail<CommError>(context.name, ": ", control_block_.failure.data());
}

void Watchdog::record(const std::string& cause, bool tell_other_hosts) {
  {
    const std::scoped_lock lock(mutex_);
    if (control_block_.failed) return;
    cause.copy(control_block_.failure.data(), control_block_.failure.size() - 1);
    control_block_.failed = true;
  }
  for (const int rank : group_.locals()) {
    group_.control_block(rank).alarm = true;
    group_.control_block(rank).event.notify();
  }
  if (network_ == nullptr) return;
  network_->expect_absences();
  if (tell_other_hosts)
    group_.world()->announce(
        {group_.id(), group_.rank(), control_block_.finished + 1, kNobody, control_block_.failure.data()});
}

void Watchdog::leave() {
  control_block_.left = true;
  control_block_.alarm = true;
  control_block_.event.notify();
}

}  // namespace plait::comm
