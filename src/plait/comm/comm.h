#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plait/comm/call.h"
#include "plait/core/tensor.h"

namespace plait::comm {

class CommunicatorImpl;
class PlanImpl;
class WorkImpl;

/// A call under way. Its buffers must stay alive, and be left alone, until it is done or the communicator is closed.
class PLAIT_API Work {
 public:
  explicit Work(std::shared_ptr<WorkImpl> impl) : impl_(std::move(impl)) {}

  /// Throws what made the call fail.
  void wait() const;
  /// Whether `wait` would return or throw at once.
  bool done() const;
  /// The rank that a finished receive heard from.
  int source() const;

 private:
  std::shared_ptr<WorkImpl> impl_;
};

/// A collective on fixed buffers that is checked and scheduled once, and then runs without allocating.
class PLAIT_API Plan {
 public:
  explicit Plan(std::shared_ptr<PlanImpl> impl) : impl_(std::move(impl)) {}

  /// When this call returns, peers have finished with the buffers too.
  void run() const;
  Work start() const;

 private:
  std::shared_ptr<PlanImpl> impl_;
};

/// Zeroed memory that ranks on the same host read directly, with no copy through staging. It suits any communicator of
/// this process, and may outlive them.
struct SharedArray : Output {
  std::shared_ptr<void> owner;
};

constexpr int kAnyRank = -1;

struct Send {
  Input in;
  int peer = 0;
  int64_t tag = 0;
};

struct Recv {
  Output out;
  int peer = kAnyRank;
  int64_t tag = 0;
};

/// A group of ranks. All make the same collective calls in the same order; sends and receives run apart from those.
///
/// A bad argument throws InvalidArgument, and the call counts as never made. Anything else throws CommError, on every
/// rank. Any thread may use it.
class PLAIT_API Communicator {
 public:
  explicit Communicator(std::shared_ptr<CommunicatorImpl> impl) : impl_(std::move(impl)) {}
  Communicator(Communicator&& other) noexcept = default;
  Communicator& operator=(Communicator&& other) noexcept;
  /// Abandons the calls under way.
  ~Communicator();

  int rank() const;
  int size() const;
  /// The ranks on each host.
  const std::vector<std::vector<int>>& hosts() const;

  void run(const Call& call);
  /// Runs the call on another thread, after the collectives started earlier.
  Work start(Call call);
  /// Every rank makes its plan together. `scratch`, if given, must hold what `resources` says. Otherwise the plan uses
  /// the communicator's.
  Plan plan(Call call, std::optional<Output> scratch = {});

  void barrier() { run({}); }
  void broadcast(Output x, int root = 0) { run({.operation = Operation::broadcast, .out = x, .root = root}); }
  void all_reduce(Output x, ReduceOp op = ReduceOp::sum) { run({Operation::all_reduce, x, x, op}); }
  void reduce(Output x, int root = 0, ReduceOp op = ReduceOp::sum) { run({Operation::reduce, x, x, op, root}); }
  void all_gather(Output out, Input in) { run({Operation::all_gather, out, in}); }
  void gather(Output out, Input in, int root = 0) { run({Operation::gather, out, in, {}, root}); }
  void reduce_scatter(Output out, Input in, ReduceOp op = ReduceOp::sum) {
    run({Operation::reduce_scatter, out, in, op});
  }
  void scatter(Output out, Input in, int root = 0) { run({Operation::scatter, out, in, {}, root}); }
  void all_to_all(Output out, Input in) { run({Operation::all_to_all, out, in}); }
  /// counts[i * size() + j] elements go from rank i to rank j.
  void all_to_all(Output out, Input in, std::span<const int64_t> counts);

  /// Waits until the peer has received the message. Messages with one tag arrive in order.
  void send(Input in, int peer, int64_t tag = 0);
  /// Returns the sender's rank.
  int recv(Output out, int peer = kAnyRank, int64_t tag = 0);
  /// No send or receive of the batch waits for another.
  void batch_send_recv(std::span<const Send> sends, std::span<const Recv> recvs);
  Work start(std::span<const Send> sends, std::span<const Recv> recvs);

  /// For buffers in the GPU `stream.gpu`, which must be this rank's alone. These wait until the other ranks have made
  /// their calls, and then queue the work on `stream.cuda`, or else on the default stream. Only the result's `wait`
  /// tells whether it succeeded. The first such call loads NCCL, and needs all ranks.
  Work enqueue(const Call& call, const Stream& stream);
  /// Each message must have a peer, and tag 0.
  Work enqueue(std::span<const Send> sends, std::span<const Recv> recvs, const Stream& stream);

  /// The ranks of one colour, ordered by key and then by rank. Every rank calls it; those with no colour get nothing.
  std::optional<Communicator> split(std::optional<int64_t> color, int64_t key = 0);

  /// Allocates a shared array. This is not a collective: peers need not call it too.
  SharedArray empty(int64_t count, DType dtype) const;

  /// Leaves, after the collectives under way or else abandoning them. Peers that still need this rank then fail.
  void close(bool wait = true);
  /// Leaves at once, and makes the other ranks fail with this reason.
  void abort(std::string_view reason);

 private:
  friend class CommunicatorControl;

  CommunicatorImpl& impl() const;

  std::shared_ptr<CommunicatorImpl> impl_;
};

/// Joins the ranks that torchrun (on one host), mpirun or srun started. With no launcher there is one rank.
PLAIT_API Communicator init(const Options& options = {});

/// Joins the processes or threads of this user and host that give the same `job`.
PLAIT_API Communicator join(std::string_view job, int rank, int size, const Options& options = {});

/// Pins this process to its share of the host's cores, keeping NUMA nodes whole where it can, and returns its CPUs. A
/// process that its launcher has bound stays as it is. Call it before anything that starts threads.
PLAIT_API std::vector<int> bind();

/// What a collective takes. The schedule's figures are those of rank 0, the root.
struct Resources {
  /// What a plan needs beyond its buffers, whatever the algorithm.
  int64_t scratch_bytes = 0;
  /// What each rank's communicator holds, for all its calls together.
  int64_t staging_bytes = 0;
  std::string algorithm;
  /// Each chunk takes this many steps.
  int64_t steps = 0;
  int64_t chunks = 0;
  int64_t sent_bytes = 0;
  /// The part of `sent_bytes` that goes to other hosts.
  int64_t network_bytes = 0;
};

/// Needs no communicator. `count` is of the largest block, for operations that have blocks.
PLAIT_API Resources resources(Operation operation, int64_t count, DType dtype, int ranks, int hosts = 1,
                              const Options& options = {});

}  // namespace plait::comm
