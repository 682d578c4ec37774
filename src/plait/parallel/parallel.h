#pragma once

// Operators that span ranks. Every rank makes the same calls in the same order.

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "plait/comm/comm.h"
#include "plait/core/tensor.h"

namespace plait::parallel {

/// How dispatched rows are quantised. docs/parallel.md defines each.
enum class Quant : uint8_t { none, int8, int8_static, mxfp8_e5m2, mxfp8_e4m3 };

/// All ranks must give the same options. With N ranks, rank r has experts r·E/N and on.
struct ExchangeOptions {
  int64_t num_experts = 0;
  int64_t hidden = 0;
  int64_t top_k = 0;
  /// The most tokens that one rank dispatches at once.
  int64_t max_tokens = 0;
  DType dtype = DType::bf16;
  Quant quant = Quant::none;
  /// Optional with int8: f32 [E, H], which multiplies each row first. It is copied from the host.
  TensorView smooth;
  /// Where the rows are: "cpu", "cuda:N", or "cuda", for the ranks of a host to take its GPUs in turn. Only the number
  /// may differ between ranks.
  std::string device = "cpu";
};

struct Dispatch {
  TensorView x;           // [B, H], contiguous.
  TensorView expert_ids;  // [B, K]. -1 is not sent.
  TensorView mask;        // Optional: bool [B] or [B, K]. False is not sent.
  /// Needed on a GPU, and only there: gives that GPU's memory for the received rows, and then for any scales. The
  /// caller owns it.
  std::function<void*(int64_t bytes)> allocate{};
};

struct Route;

/// A row for each pair (token, k) that came to this rank, ordered by local expert, source rank, token and k. The views
/// are valid while `route` lives. All but the rows and their scales are on the host.
struct Received {
  TensorView rows;    // [A, H]
  TensorView scales;  // If quantised: f32 [A, 1], or e8m0 [A, blocks].
  TensorView origin;  // int32 [A, 3]: source rank, token and k.
  TensorView ends;    // int32 [E/N, N]: where the rows of each local expert and source end.
  TensorView counts;  // int64 [E/N]
  std::shared_ptr<const Route> route;
};

/// out[t] = shared[t] + Σₖ weights[t, k]·(the expert's output for (t, k)), in f32 and in that order, rounded once.
struct Combine {
  TensorView expert_out;  // [A, H], contiguous, in the order of the rows received.
  TensorView out;         // [B, H]. May be `shared`.
  TensorView weights;     // Optional: [B, K]
  TensorView shared;      // Optional: [B, H]
};

/// Sends tokens to experts on other ranks, and their results back. For one thread at a time.
///
/// A bad argument throws InvalidArgument, and makes the other ranks throw CommError. Later calls are then refused.
class PLAIT_API ExpertExchange {
 public:
  /// All ranks of `comm` construct their exchanges together. `comm` is not used afterwards.
  ExpertExchange(comm::Communicator& comm, const ExchangeOptions& options);
  ExpertExchange(ExpertExchange&& other) noexcept;
  ExpertExchange& operator=(ExpertExchange&& other) noexcept;
  ~ExpertExchange();

  Received dispatch(const Dispatch& call, Stream stream = {}) {
    send_dispatch(call, stream);
    return receive_dispatch(stream);
  }

  void combine(const Received& received, const Combine& call, Stream stream = {}) {
    send_combine(received, call, stream);
    receive_combine(stream);
  }

  /// Leave a send's tensors alone until its receive, which must come before the next of its kind. On CPUs, a send waits
  /// for nobody. On GPUs it is like `Communicator::enqueue`: it queues all the work, and the receive waits for the
  /// rows.
  void send_dispatch(const Dispatch& call, Stream stream = {});
  Received receive_dispatch(Stream stream = {});
  void send_combine(const Received& received, const Combine& call, Stream stream = {});
  void receive_combine(Stream stream = {});

  /// Makes the other ranks fail with this reason, and lets go of the tensors of sends under way.
  void abort(std::string_view reason);
  /// Lets go of the tensors of sends under way, and gives the other ranks no reason.
  void close();

 private:
  class Impl;

  Impl& impl() const;

  std::unique_ptr<Impl> impl_;
};

/// Matrices are of one float type. `b` may have any strides. A bad argument is as for a collective.
struct Matmul {
  TensorView a;     // [M, K]
  TensorView b;     // [K, N]
  TensorView out;   // Contiguous.
  TensorView bias;  // Optional: [N], contiguous, added once at the end.
};

/// With W ranks, `out` [M/W, N] is this rank's rows of the sum of all ranks' a·b.
PLAIT_API void matmul_reduce_scatter(const Matmul& call, comm::Communicator& comm, Stream stream = {});
/// `out` [W·M, N] is all ranks' `a`, one after another, times this rank's `b`. `a` must be contiguous.
PLAIT_API void all_gather_matmul(const Matmul& call, comm::Communicator& comm, Stream stream = {});

}  // namespace plait::parallel
