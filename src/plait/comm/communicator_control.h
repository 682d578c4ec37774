#pragma once

// What the rest of Plait needs of a communicator beyond comm.h. This header is not installed.

#include <cstddef>

#include "plait/comm/clock.h"
#include "plait/comm/comm.h"
#include "plait/core/function_ref.h"

namespace plait::comm {

/// A view of a communicator, for code that builds its own protocol on one. The communicator must stay alive, and must
/// not be moved, while the view is used.
class CommunicatorControl {
 public:
  /// Throws if the communicator has been moved from, or was inherited through fork.
  explicit CommunicatorControl(Communicator& communicator);

  /// A new communicator of the same ranks, in strict mode. All ranks call this together.
  Communicator strict_copy() const;
  /// How many rounds of collectives this rank has finished. Each collective takes at least one.
  int64_t finished_rounds() const;

  // Timeouts.
  Seconds timeout() const;
  /// Applies to the waits that start from now on.
  void set_timeout(Seconds timeout) const;
  /// Starts a barrier whose timeout overrides the communicator's.
  Work start_barrier(Seconds timeout) const;
  /// Sets how long a wait yields its core before it sleeps. Call this before any other thread waits.
  void set_yield_time(Seconds time) const;

  // Failures.
  /// Throws CommError, which names `call`, if this rank has closed the communicator or knows that it has failed.
  void check_before_call(std::string_view call) const;
  /// If `body` throws, makes every rank fail, and rethrows.
  void guard(FunctionRef<void()> body) const;
  /// After a failure, waits until no send or receive touches its buffer any longer.
  void stop_sends_and_receives() const;

  // The ranks on this host. All but this rank are its neighbours.
  bool is_local(int rank) const;
  int64_t local_size() const;
  /// How many ranks, including this one, may run on some of this rank's CPUs.
  int cpu_sharers() const;
  /// Allocates zeroed shared memory on all ranks together. Returns each rank's memory, or null for a rank on another
  /// host.
  std::vector<std::shared_ptr<std::byte>> allocate_shared(int64_t bytes) const;
  /// Waits until `is_missing` is false for every rank on this host. A failure or the timeout throws CommError, which
  /// names `call`.
  void await_local_ranks(std::string_view call, FunctionRef<bool(int)> is_missing) const;
  /// Wakes a rank on this host, in case it is sleeping in `await_local_ranks`.
  void notify(int rank) const;

  // GPUs.
  /// The GPU that this rank uses unless told otherwise: the ranks of a host take its GPUs in turn.
  int usual_gpu() const;
  /// As the communicator's, but on the stream of the back end's `run` that this thread is in, as are the next two.
  Work enqueue(const Call& call) const;
  /// For many collectives that are compared only once, and so can be part of a graph. `agree` must make sure, through a
  /// collective of the hosts, that all ranks will queue the same ones. Then `queue` may call `launch`. The ranks must
  /// have connected their GPUs, by an `enqueue`.
  Work enqueue_agreed(std::string_view name, FunctionRef<void()> agree, FunctionRef<void()> queue) const;
  void launch(const Call& call) const;

 private:
  Communicator& communicator_;
  CommunicatorImpl& impl_;
};

/// Gathers every rank's `own`, which is plain data.
template <class T>
std::vector<T> gather_values(Communicator& communicator, const T& own) {
  std::vector<T> all(communicator.size());
  communicator.all_gather({all.data(), std::ssize(all) * int64_t{sizeof(T)}, DType::uint8},
                          {&own, sizeof(T), DType::uint8});
  return all;
}

}  // namespace plait::comm
