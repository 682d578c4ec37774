#include "plait/backend/interface/device_collectives.h"

#include "plait/backend/cuda/kernels/exchange/rows.h"
#include "plait/backend/cuda/nccl_communicator.h"
#include "plait/backend/cuda/queue.h"

namespace plait::cuda {
namespace {

class RecordedEvent final : public DeviceEvent {
 public:
  RecordedEvent() { record_event(event_.get()); }

  bool has_passed() const override {
    const CaptureModeGuard guard;
    const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(event_.get()));
    status == cudaErrorNotReady ? clear_error(status) : check(status, "running kernels");
    return status == cudaSuccess;
  }

 private:
  std::shared_ptr<void> event_ = make_event();
};

int current_gpu_index() {
  int index = 0;
  check(cudaGetDevice(&index), "choosing a GPU");
  return index;
}

std::string current_bus_id() {
  std::array<char, 32> text{};
  check(cudaDeviceGetPCIBusId(text.data(), text.size(), current_gpu_index()), "asking what the GPU is");
  return text.data();
}

bool current_stream_is_capturing() {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(current_stream(), &capture), "starting a collective");
  return capture != cudaStreamCaptureStatusNone;
}

}  // namespace

extern constexpr DeviceCollectives kDeviceCollectives{
    .count_gpus = [] { return static_cast<int>(describe_gpus().size()); },
    .can_reduce = nccl_can_reduce,
    .run = run,
    .current_gpu = current_gpu_index,
    .bus_id = current_bus_id,
    .is_capturing = current_stream_is_capturing,
    .graph_discards = graph_discards,
    .record_event = []() -> std::unique_ptr<DeviceEvent> { return std::make_unique<RecordedEvent>(); },
    .make_id = make_nccl_id,
    .connect = connect_nccl,
    .gather_tokens = gather_tokens,
    .quantize_rows = quantize_rows,
};

}  // namespace plait::cuda
