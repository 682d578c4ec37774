#pragma once

#include "plait/comm/collective/collectives.h"
#include "plait/comm/collective/sequencer.h"
#include "plait/comm/gpu/gpu_calls.h"
#include "plait/comm/p2p/p2p_engine.h"

namespace plait::comm {

/// A communicator's state. Its Plans and Works share ownership of that state.
class CommunicatorImpl {
 public:
  static Communicator open(std::unique_ptr<Group> group, Seconds timeout) {
    const auto destroy = [](CommunicatorImpl* impl) {
      if (impl->process.is_this_one()) delete impl;
    };
    return Communicator(std::shared_ptr<CommunicatorImpl>(new CommunicatorImpl(std::move(group), timeout), destroy));
  }

  std::optional<Communicator> split(std::optional<int64_t> color, int64_t key, const CommSettings& settings);

  /// Makes the calls under way fail, and waits until they have.
  void leave() {
    if (!process.is_this_one()) return;
    gpu_link.forget_finished_calls();
    watchdog.leave();
    if (!sequencer.is_running_here()) sequencer.stop();
    p2p.stop();
    gpu_link.stop();
  }

  const Process process;
  const std::unique_ptr<Group> group;
  Watchdog watchdog;
  Collectives collectives;
  P2pEngine p2p;
  GpuLink gpu_link{*group, watchdog};
  GpuCalls gpu_calls{*group, watchdog, collectives, p2p, gpu_link};
  Sequencer sequencer;

 private:
  CommunicatorImpl(std::unique_ptr<Group> ranks, Seconds timeout)
      : group(std::move(ranks)), watchdog(*group, timeout), collectives(*group, watchdog), p2p(*group, watchdog) {}
};

}  // namespace plait::comm
