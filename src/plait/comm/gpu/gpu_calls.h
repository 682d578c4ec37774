#pragma once

#include "plait/comm/collective/collectives.h"
#include "plait/comm/gpu/gpu_link.h"
#include "plait/comm/p2p/p2p_engine.h"

namespace plait::comm {

/// Runs one group's calls on buffers in GPUs. The hosts check and compare each call as they do their own, so that a GPU
/// is never given work that its peers will not match.
///
/// It is for one thread at a time, and queues on the stream of the back end's `run` that the thread is in.
class GpuCalls {
 public:
  GpuCalls(const Group& group, Watchdog& watchdog, Collectives& collectives, P2pEngine& p2p, GpuLink& link)
      : group_(group), watchdog_(watchdog), collectives_(collectives), p2p_(p2p), link_(link) {}

  /// `owner` is as for `GpuLink::watch`.
  std::shared_ptr<WorkImpl> enqueue(const CallLayout& layout, std::shared_ptr<void> owner);
  std::shared_ptr<WorkImpl> enqueue(std::span<const Send> sends, std::span<const Recv> recvs,
                                    std::shared_ptr<void> owner);
  /// Waits for the calls under way, unless they fail.
  void finish();

 private:
  void check_stream(std::string_view name) const;
  void connect_once();

  const Group& group_;
  Watchdog& watchdog_;
  Collectives& collectives_;
  P2pEngine& p2p_;
  GpuLink& link_;
  std::optional<int> gpu_;  // Once connected.
};

}  // namespace plait::comm
