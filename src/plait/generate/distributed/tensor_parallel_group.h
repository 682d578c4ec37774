#pragma once

#include <chrono>
#include <optional>
#include <span>

#include "plait/comm/comm.h"
#include "plait/core/function_ref.h"
#include "plait/core/tensor.h"
#include "plait/generate/checkpoint/weight_shard.h"

namespace plait {

struct Backend;

/// The ranks that split a model, and the collectives that they run. With one rank, these cost nothing.
class TensorParallelGroup {
 public:
  /// The group uses a strict communicator of its own, which all ranks of `comm` make together.
  explicit TensorParallelGroup(comm::Communicator* comm = nullptr);

  const WeightShard& shard() const { return shard_; }
  bool alone() const { return !comm_; }
  comm::Communicator& comm() { return comm_.value(); }

  /// How many ranks, with this one, share its host's memory, and its CPUs.
  int64_t on_this_host() const { return on_this_host_; }
  int64_t on_these_cpus() const { return on_these_cpus_; }

  /// How long a rank waits for another before it gives up.
  std::chrono::duration<double> timeout();

  /// The GPU that this rank takes if none is named.
  int usual_gpu();
  /// From now on, matrices are in GPUs. All ranks call this within the back end's `run`.
  void connect_gpus(const Backend& backend);

  /// The `shape` of a step that the back end may replay, or else nothing.
  using Shape = std::span<const int64_t>;
  /// Calls `body`, within which a step's sums and gathers must be, with the shape to use in `repeat`. If any rank's is
  /// empty, all are.
  void run_step(Shape shape, FunctionRef<void(Shape)> body);
  /// As the back end's.
  void repeat(const Backend& backend, Shape shape, FunctionRef<void()> body);

  int64_t least(int64_t own);
  /// Adds up every rank's matrix in place. The padding between rows is summed too, so the caller must own it.
  void sum(const TensorView& x);
  /// Each rank's matrix goes to rank 0, where those of the others follow its own in memory. So does the padding.
  void gather(const TensorView& x);

  /// Ends the waits of any thread of this rank.
  void leave();

  /// If `body` throws, the other ranks fail too rather than wait for this one.
  void together(FunctionRef<void()> body);

 private:
  void run(const comm::Call& call);

  std::optional<comm::Communicator> comm_;
  bool on_gpus_ = false;
  WeightShard shard_;
  int64_t on_this_host_ = 1;
  int64_t on_these_cpus_ = 1;
};

}  // namespace plait
