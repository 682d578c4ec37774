#pragma once

// What ranks need of a back end to exchange data between their GPUs.

#include <array>
#include <memory>
#include <span>
#include <string>

#include "plait/core/function_ref.h"
#include "plait/core/reduce_op.h"
#include "plait/core/tensor.h"

namespace plait {

/// One rank's part in a collective, or one message. Only a reduction needs a type other than bytes.
struct DeviceTransfer {
  enum class Kind : uint8_t { all_reduce, reduce, reduce_scatter, broadcast, all_gather, send, receive };

  Kind kind;
  const void* in = nullptr;
  void* out = nullptr;
  int64_t count = 0;  // Of one block, if there is a block for each rank.
  int peer = 0;       // Or the root.
  DType dtype = DType::uint8;
  ReduceOp op = ReduceOp::sum;
};

/// One rank's connections to the GPUs of the others, for one thread at a time. It never waits for another rank, and
/// checks nothing: the ranks' calls must match.
class DeviceCommunicator {
 public:
  /// One rank makes this, and all use it to find each other.
  using Id = std::array<char, 128>;

  DeviceCommunicator() = default;
  DeviceCommunicator(const DeviceCommunicator&) = delete;
  DeviceCommunicator& operator=(const DeviceCommunicator&) = delete;
  /// Ends the transfers under way, whose outputs are then unspecified. Then it waits until all recorded graphs that
  /// have transfers are gone, so a thread that has such graphs must leave this to another.
  virtual ~DeviceCommunicator() = default;

  /// Starts to queue transfers that run together. The communicator must be ready.
  virtual void start(std::span<const DeviceTransfer> transfers) = 0;
  /// Whether it is connected, and has queued all that was started. Throws if it has failed.
  virtual bool is_ready() = 0;
};

/// A place in a stream.
class DeviceEvent {
 public:
  DeviceEvent() = default;
  DeviceEvent(const DeviceEvent&) = delete;
  DeviceEvent& operator=(const DeviceEvent&) = delete;
  virtual ~DeviceEvent() = default;

  /// Any thread may ask.
  virtual bool has_passed() const = 0;
};

/// out[i] = x[rows[i]], for matrices of one type whose rows are contiguous.
struct GatherTokensArgs {
  TensorView x;
  const int32_t* rows = nullptr;
  TensorView out;
};

/// Quantizes x[rows[i]] into out[i] and scales[i], to the bits of `quantize_token`.
struct QuantizeRowsArgs {
  TensorView x;
  const int32_t* rows = nullptr;  // Optional: by default i.
  TensorView out;                 // Its rows are contiguous, as are those of the scales.
  TensorView scales;
  TensorView smooth;  // Optional for int8: row i is first multiplied by smooth[smooth_rows[i]].
  const int32_t* smooth_rows = nullptr;
  bool unscaled = false;
};

struct DeviceCollectives {
  /// Throws if there is no driver or no GPU.
  int (*count_gpus)();
  bool (*can_reduce)(DType dtype, ReduceOp op);
  /// As in Runtime. The functions below must be called within it, and act on its stream.
  void (*run)(const Stream& stream, FunctionRef<void()> body);

  int (*current_gpu)();
  /// The same in all processes of a host, however they number their GPUs.
  std::string (*bus_id)();
  /// Whether the stream's work goes into a graph.
  bool (*is_capturing)();
  /// How often `repeat` has had to forget the stream's recorded calls.
  int64_t (*graph_discards)();
  std::unique_ptr<DeviceEvent> (*record_event)();

  // These two throw if NCCL cannot be loaded.
  DeviceCommunicator::Id (*make_id)();
  std::unique_ptr<DeviceCommunicator> (*connect)(const DeviceCommunicator::Id& id, int rank, int ranks);

  void (*gather_tokens)(const GatherTokensArgs& args);
  void (*quantize_rows)(const QuantizeRowsArgs& args);
};

/// Throws if there is no back end for GPUs.
const DeviceCollectives& device_collectives();

}  // namespace plait
