#include "plait/backend/cuda/queue.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "plait/core/check.h"

namespace plait::cuda {
namespace {

/// An engine has a graph for each batch size and each power of two of length, which seldom comes near this limit.
constexpr size_t kMaxGraphs = 512;

template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { clear_error(kDestroy(handle)); }
};

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

struct ShapeOrder {
  using is_transparent = void;
  bool operator()(std::span<const int64_t> a, std::span<const int64_t> b) const {
    return std::ranges::lexicographical_compare(a, b);
  }
};

/// A stream, with its scratch memory and recorded graphs.
struct GpuQueue {
  const Gpu* gpu = nullptr;
  cudaStream_t stream = nullptr;
  Owned<cudaStream_t, cudaStreamDestroy> owned;  // Empty if the stream is the caller's.
  std::array<Buffer, 4> scratch;
  std::map<std::vector<int64_t>, GraphExec, ShapeOrder> graphs;  // Empty for a shape that has been seen once.
  int64_t graph_discards = 0;

  void discard_graphs() {
    graphs.clear();
    ++graph_discards;
  }
};

thread_local GpuQueue* active = nullptr;

GpuQueue& active_queue() {
  require<Error>(active != nullptr, "the GPU was used with no stream");
  return *active;
}

class ActiveQueueGuard {
 public:
  explicit ActiveQueueGuard(GpuQueue& queue) : outer_(std::exchange(active, &queue)) {}
  ActiveQueueGuard(const ActiveQueueGuard&) = delete;
  ActiveQueueGuard& operator=(const ActiveQueueGuard&) = delete;
  ~ActiveQueueGuard() {
    if (!active->owned) active->scratch = {};
    active = outer_;
  }

 private:
  GpuQueue* outer_;
};

GpuQueue& own_queue(int gpu) {
  thread_local std::map<int, GpuQueue> queues;
  GpuQueue& queue = queues[gpu];
  if (queue.owned) return queue;
  queue.gpu = &Gpu::open(gpu);
  // A blocking stream would forbid other threads the default one while a graph is being recorded.
  check(cudaStreamCreateWithFlags(&queue.stream, cudaStreamNonBlocking), "making a stream");
  queue.owned.reset(queue.stream);
  return queue;
}

/// Any thread may call this, outside `run` too. It waits for the kernels that may still be using the memory.
void free_owned(void* memory) {
  const CaptureModeGuard guard;
  clear_error(cudaFree(memory));
}

void free_pinned(void* memory) {
  const CaptureModeGuard guard;
  clear_error(cudaFreeHost(memory));
}

void check_allocation(cudaError_t status, int64_t bytes) {
  if (status == cudaErrorMemoryAllocation) {
    clear_error(status);
    fail<OutOfMemoryError>("could not allocate ", ByteCount{bytes}, " on the GPU, which has ",
                           ByteCount{available_memory()}, " free");
  }
  check(status, "allocating");
}

/// Returns null if the capture was invalidated, as happens when another thread waits for the whole GPU.
GraphExec record(FunctionRef<void()> body) {
  check(cudaStreamBeginCapture(current_stream(), cudaStreamCaptureModeThreadLocal), "recording a graph");
  bool whole = true;
  try {
    body();
  } catch (...) {  // An error in `body` itself is thrown again when `body` runs without capture.
    whole = false;
  }
  cudaGraph_t recorded = nullptr;
  const cudaError_t status = cudaStreamEndCapture(current_stream(), &recorded);
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
  clear_error(status);
  if (!whole || status != cudaSuccess) return nullptr;
  cudaGraphExec_t graph_exec = nullptr;
  check(cudaGraphInstantiateWithFlags(&graph_exec, graph.get(), 0), "making a graph");
  return GraphExec(graph_exec);
}

bool graphs_are_wanted() {
  const char* setting = std::getenv("PLAIT_CUDA_GRAPHS");
  return setting == nullptr || std::string_view(setting) != "0";
}

}  // namespace

const Gpu& current_gpu() { return *active_queue().gpu; }
cudaStream_t current_stream() { return active_queue().stream; }
int64_t graph_discards() { return active_queue().graph_discards; }

void refuse_callers_graph() {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  if (!active_queue().owned) check(cudaStreamIsCapturing(current_stream(), &capture), "copying");
  require<Error>(capture == cudaStreamCaptureStatusNone,
                 "this call copies lengths or indices between the host and the GPU, so no CUDA graph can capture it");
}

// Before CUDA 12.3, a graph cannot record that they do.
bool kernels_may_overlap() { return CUDART_VERSION >= 12030 && active_queue().owned != nullptr; }

void run(const Stream& stream, FunctionRef<void()> body) {
  const DeviceGuard device_guard(stream.gpu);
  const CaptureModeGuard capture_mode_guard;
  GpuQueue borrowed{.gpu = &Gpu::open(stream.gpu), .stream = static_cast<cudaStream_t>(stream.cuda.value_or(nullptr))};
  const ActiveQueueGuard guard(stream.cuda ? borrowed : own_queue(stream.gpu));
  body();
  if (!stream.cuda) await_stream();
}

// The first call with a shape allocates what it needs, the second is recorded, and the rest replay that.
void repeat(std::span<const int64_t> shape, FunctionRef<void()> body) {
  if (!graphs_are_wanted()) return body();
  auto& graphs = active_queue().graphs;
  if (!graphs.contains(shape)) {
    body();
    if (graphs.size() == kMaxGraphs) active_queue().discard_graphs();
    graphs.try_emplace({shape.begin(), shape.end()});
    return;
  }
  if (!graphs.find(shape)->second) graphs.insert_or_assign({shape.begin(), shape.end()}, record(body));
  const GraphExec& graph = graphs.find(shape)->second;
  graph ? check(cudaGraphLaunch(graph.get(), current_stream()), "replaying a graph") : body();
}

Buffer allocate(int64_t bytes) {
  GpuQueue& queue = active_queue();
  queue.discard_graphs();  // The graphs may point into memory that this allocation replaces.
  if (queue.owned) return allocate_lasting(bytes);
  void* data = nullptr;
  check_allocation(cudaMallocFromPoolAsync(&data, std::max<int64_t>(bytes, 1), queue.gpu->pool, queue.stream), bytes);
  return {data, bytes, [](void* memory) { clear_error(cudaFreeAsync(memory, active->stream)); }};
}

Buffer allocate_lasting(int64_t bytes) {
  void* data = nullptr;
  check_allocation(cudaMalloc(&data, std::max<int64_t>(bytes, 1)), bytes);
  return {data, bytes, free_owned};
}

Buffer allocate_pinned(int64_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMallocHost(&data, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    clear_error(status);
    fail<OutOfMemoryError>("could not pin ", ByteCount{bytes}, " of the host's memory for the GPU");
  }
  check(status, "pinning memory");
  return {data, bytes, free_pinned};
}

int64_t available_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the free memory");
  return static_cast<int64_t>(free);
}

// From pageable host memory, the driver has copied the bytes by the time that the call returns.
void queue_copy(void* destination, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  refuse_callers_graph();
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, current_stream()), "copying");
}

void read_back(void* destination, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  queue_copy(destination, source, bytes);
  await_stream();
}

void queue_zeros(void* memory, int64_t bytes) {
  if (bytes > 0) check(cudaMemsetAsync(memory, 0, bytes, current_stream()), "clearing memory");
}

void await_stream() { check(cudaStreamSynchronize(current_stream()), "running kernels"); }

std::shared_ptr<void> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return Owned<cudaStream_t, cudaStreamDestroy>(stream);
}

std::shared_ptr<void> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  return Owned<cudaEvent_t, cudaEventDestroy>(event);
}

void record_event(void* event) {
  check(cudaEventRecord(static_cast<cudaEvent_t>(event), current_stream()), "recording an event");
}

void follow_event(void* event) {
  check(cudaStreamWaitEvent(current_stream(), static_cast<cudaEvent_t>(event)), "waiting for an event");
}

void* scratch_bytes(ScratchArea area, int64_t bytes) {
  GpuQueue& queue = active_queue();
  Buffer& buffer = queue.scratch[static_cast<size_t>(area)];
  if (queue.owned) return ensure_capacity<std::byte>(buffer, bytes, allocate);
  if (buffer.size() < bytes) buffer = allocate(bytes);  // The buffer lasts for one call, so it needs no room to grow.
  return buffer.data();
}

}  // namespace plait::cuda
