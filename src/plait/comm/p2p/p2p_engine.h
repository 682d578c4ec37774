#pragma once

#include <condition_variable>
#include <thread>

#include "plait/comm/p2p/matcher.h"
#include "plait/comm/work_impl.h"

namespace plait::comm {

/// Runs one group's sends and receives. A thread that waits for any batch makes progress on all batches. A background
/// thread does the same for asynchronous batches, which nobody may be waiting for. That thread has no timeout, so a
/// receive can be posted long before its send.
class P2pEngine {
 public:
  P2pEngine(const Group& group, Watchdog& watchdog) : group_(group), watchdog_(watchdog), matcher_(group, watchdog) {}

  /// Throws InvalidArgument.
  P2pBatch make_batch(std::span<const Send> sends, std::span<const Recv> recvs) const;
  void run(P2pBatch& batch);
  /// Returns the rank that the first receive heard from.
  int run(std::span<const Send> sends, std::span<const Recv> recvs);
  /// The result keeps `owner` alive, and `owner` must keep this engine alive.
  std::shared_ptr<WorkImpl> start(std::span<const Send> sends, std::span<const Recv> recvs,
                                  std::shared_ptr<void> owner);
  /// Call this after the rank has left, and before destruction. No buffer is touched afterwards.
  void stop();

 private:
  class StartedBatch;

  void add(P2pBatch& batch);
  void await(P2pBatch& batch, bool timed);
  void abandon();
  void serve();

  const Group& group_;
  Watchdog& watchdog_;
  std::mutex mutex_;
  Matcher matcher_;
  std::deque<std::shared_ptr<P2pBatch>> background_batches_;
  std::condition_variable changed_;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace plait::comm
