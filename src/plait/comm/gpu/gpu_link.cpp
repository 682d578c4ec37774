#include "plait/comm/gpu/gpu_link.h"

#include <algorithm>

#include "plait/core/interruption.h"
#include "plait/core/process.h"

namespace plait::comm {
namespace {

constexpr std::chrono::milliseconds kGpuMonitorPeriod(20);
// Nothing wakes a thread when a GPU has finished. It yields its core at first, and then sleeps between looks.
constexpr std::chrono::milliseconds kGpuYieldTime(1);
constexpr std::chrono::microseconds kGpuPollPeriod(50);
/// If a rank's death has broken a connection, news of that death follows within this time.
constexpr std::chrono::milliseconds kWaitForCause(300);
/// A neighbour's GPU may also be busy with calls that never needed this rank, so closing waits no longer than this.
constexpr std::chrono::seconds kWaitForNeighbours(2);

}  // namespace

class GpuLink::StartedCall final : public WorkImpl {
 public:
  StartedCall(GpuLink& link, std::shared_ptr<GpuCall> call, std::shared_ptr<void> owner)
      : link_(link), call_(std::move(call)), owner_(std::move(owner)) {}

  void wait() override {
    process_.require_this_one("work");
    link_.await(call_->name, [&] { return link_.has_finished(*call_); });
  }

  bool done() override {
    link_.forget_finished_calls();
    return call_->finished || link_.watchdog_.has_failed();
  }

 private:
  Process process_;
  GpuLink& link_;
  std::shared_ptr<GpuCall> call_;
  std::shared_ptr<void> owner_;
};

std::shared_ptr<WorkImpl> GpuLink::watch(std::string_view name, FunctionRef<void()> agree, FunctionRef<void()> queue,
                                         std::shared_ptr<void> owner) {
  watchdog_.check_before_call({.name = name, .round = 0});
  const auto call = std::make_shared<GpuCall>(name);
  watchdog_.guard([&] {
    std::unique_lock lock(mutex_);
    if (!monitor_.joinable() && !stopped_) monitor_ = std::thread(&GpuLink::monitor, this);
    // The call counts before any peer can have heard of it, so that peers never miss the death of a rank they need.
    calls_.push_back(call);
    group_.own_control_block().has_gpu_calls = true;
    lock.unlock();
    agree();
    lock.lock();
    call->timed_from = Clock::now();
    lock.unlock();
    queue();
    std::unique_ptr<DeviceEvent> end = device_collectives().record_event();
    lock.lock();
    call->end = std::move(end);
  });
  return std::make_shared<StartedCall>(*this, call, std::move(owner));
}

void GpuLink::connect(const DeviceCommunicator::Id& id) {
  const std::scoped_lock lock(communicator_mutex_);
  communicator_ = device_collectives().connect(id, group_.rank(), group_.size());
}

void GpuLink::launch(std::string_view name, std::span<const DeviceTransfer> transfers) {
  const auto is_ready = [&] { return use_communicator(name, [&] { return communicator_->is_ready(); }); };
  await(name, is_ready);
  if (transfers.empty()) return;
  use_communicator(name, [&] {
    communicator_->start(transfers);
    return true;
  });
  await(name, is_ready);
}

/// Returns what `use` does, or false if there is no communicator yet.
bool GpuLink::use_communicator(std::string_view name, FunctionRef<bool()> use) {
  const std::scoped_lock lock(communicator_mutex_);
  watchdog_.check({name});  // This throws if the monitor has taken the communicator.
  try {
    return communicator_ && use();
  } catch (const Error&) {
    std::this_thread::sleep_for(kWaitForCause);
    check_peers(name);
    watchdog_.fail({name}, describe_exception(group_.rank()));
  }
}

void GpuLink::await(std::string_view name, FunctionRef<bool()> done) {
  const Clock::time_point start = Clock::now();
  for (Clock::time_point heeded = start; !done();) {
    watchdog_.check({name});
    const Clock::time_point now = Clock::now();
    now - start < kGpuYieldTime ? std::this_thread::yield() : std::this_thread::sleep_for(kGpuPollPeriod);
    if (now - heeded < kGpuMonitorPeriod) continue;
    heeded = now;
    Interruption::heed();
  }
}

bool GpuLink::has_finished(const GpuCall& call) {
  try {
    if (!call.finished) watchdog_.guard([&] { retire_finished_calls(); });
  } catch (const Error&) {
    if (!call.finished) throw;  // Otherwise it is a later call that has failed.
  }
  return call.finished;
}

void GpuLink::retire_finished_calls() {
  const std::scoped_lock lock(mutex_);
  while (!calls_.empty() && calls_.front()->end && calls_.front()->end->has_passed()) {
    // A call also ends when this rank or a peer gives it up, and that rank reports its failure first.
    watchdog_.check({calls_.front()->name});
    calls_.front()->finished = true;
    calls_.front()->end.reset();
    calls_.pop_front();
    if (!calls_.empty() && calls_.front()->timed_from) calls_.front()->timed_from = Clock::now();
  }
  if (calls_.empty()) group_.own_control_block().has_gpu_calls = false;
}

void GpuLink::forget_finished_calls() {
  try {
    retire_finished_calls();
  } catch (const Error&) {
    watchdog_.broadcast_current_exception();
  }
}

void GpuLink::finish() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<GpuCall> last = calls_.empty() ? nullptr : calls_.back();
  lock.unlock();
  if (last) await(last->name, [&] { return has_finished(*last); });
}

/// A rank that has left with no call under way has done its part in all that this rank has queued.
void GpuLink::check_peers(std::string_view name) {
  watchdog_.check_peers({name}, [&](int rank) { return group_.control_block(rank).has_gpu_calls.load(); });
}

void GpuLink::check_oldest_call() {
  retire_finished_calls();
  std::unique_lock lock(mutex_);
  if (calls_.empty()) return;
  const std::string_view name = calls_.front()->name;
  const Seconds waited = Clock::now() - calls_.front()->timed_from.value_or(Clock::now());
  lock.unlock();
  check_peers(name);
  use_communicator(name, [&] { return communicator_->is_ready(); });
  if (waited > watchdog_.timeout()) {
    watchdog_.fail({name}, concat("the GPU of rank ", group_.rank(), " did not finish within the timeout of ",
                                  watchdog_.timeout().count(), " s"));
  }
}

/// This rank's part of a call can end while a neighbour's GPU still reads the buffers of its connections.
void GpuLink::let_neighbours_finish() const {
  const auto is_busy = [&](int rank) {
    const RankControlBlock& block = group_.control_block(rank);
    return block.has_gpu_calls && !block.failed && !block.left;
  };
  const Clock::time_point end = Clock::now() + kWaitForNeighbours;
  while (!watchdog_.has_failed() && std::ranges::any_of(group_.locals(), is_busy) && Clock::now() < end)
    std::this_thread::sleep_for(kGpuYieldTime);
}

void GpuLink::monitor() {
  try {
    for (bool stopped = false; !stopped; check_oldest_call()) {
      std::unique_lock lock(mutex_);
      stopped = stopping_.wait_for(lock, kGpuMonitorPeriod, [&] { return stopped_; });
    }
    let_neighbours_finish();
  } catch (...) {
    watchdog_.broadcast_current_exception();
  }
  std::unique_lock lock(communicator_mutex_);
  const std::unique_ptr<DeviceCommunicator> abandoned = std::move(communicator_);
  lock.unlock();  // Destroying it may take long.
}

void GpuLink::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  stopping_.notify_one();
  std::thread thread = std::move(monitor_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

}  // namespace plait::comm
