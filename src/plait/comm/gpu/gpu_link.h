#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "plait/backend/interface/device_collectives.h"
#include "plait/comm/watchdog.h"
#include "plait/comm/work_impl.h"

namespace plait::comm {

/// A group's connections between its GPUs, and the calls that are under way on them.
///
/// A GPU whose peer has died would wait for ever, and so would every thread that waits for that GPU. So a monitor
/// thread watches the calls. At the first failure it destroys the connections, which lets the streams go on.
class GpuLink {
 public:
  GpuLink(const Group& group, Watchdog& watchdog) : group_(group), watchdog_(watchdog) {}

  // These three are for one thread at a time, within the back end's `run`.

  /// Calls `agree`, which waits for the other ranks' hosts, and then `queue`, which gives the stream work that waits
  /// for their GPUs. If either throws, all ranks fail. The result keeps `owner` alive, which must keep this link alive.
  std::shared_ptr<WorkImpl> watch(std::string_view name, FunctionRef<void()> agree, FunctionRef<void()> queue,
                                  std::shared_ptr<void> owner);
  /// Only starts to connect.
  void connect(const DeviceCommunicator::Id& id);
  /// Call this within `queue`. It returns when the transfers are in the stream.
  void launch(std::string_view name, std::span<const DeviceTransfer> transfers);

  /// Waits for the calls under way.
  void finish();
  /// Call this before the rank leaves, so that it does not seem to abandon calls that have finished.
  void forget_finished_calls();
  /// Call this after the rank has left, and before destruction. It waits for any graphs that have this link's transfers
  /// to be destroyed, so a thread that recorded some must have ended, or be about to.
  void stop();

 private:
  class StartedCall;

  struct GpuCall {
    std::string_view name;
    std::optional<Clock::time_point> timed_from;  // Once the hosts have agreed.
    std::unique_ptr<DeviceEvent> end;             // Once it is queued.
    std::atomic<bool> finished = false;
  };

  bool has_finished(const GpuCall& call);
  void retire_finished_calls();
  void await(std::string_view name, FunctionRef<bool()> done);
  bool use_communicator(std::string_view name, FunctionRef<bool()> use);
  void check_peers(std::string_view name);
  void check_oldest_call();
  void let_neighbours_finish() const;
  void monitor();

  const Group& group_;
  Watchdog& watchdog_;

  std::mutex communicator_mutex_;
  std::unique_ptr<DeviceCommunicator> communicator_;

  std::mutex mutex_;  // Guards the members below.
  std::deque<std::shared_ptr<GpuCall>> calls_;
  bool stopped_ = false;
  std::condition_variable stopping_;
  std::thread monitor_;
};

}  // namespace plait::comm
