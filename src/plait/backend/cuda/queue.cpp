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

/// An engine has one for each size of batch and power of two of length, and seldom nearly this many.
constexpr size_t kMaxGraphs = 512;

template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { dismiss(kDestroy(handle)); }
};

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using Replayable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

struct ShapeOrder {
  using is_transparent = void;
  bool operator()(std::span<const int64_t> a, std::span<const int64_t> b) const {
    return std::ranges::lexicographical_compare(a, b);
  }
};

/// A stream, with what its kernels keep.
struct Queue {
  const Gpu* gpu = nullptr;
  cudaStream_t stream = nullptr;
  Owned<cudaStream_t, cudaStreamDestroy> owned;  // Empty if the stream is the caller's.
  std::array<Buffer, 4> scratch;
  std::map<std::vector<int64_t>, Replayable, ShapeOrder> graphs;  // Empty for a shape that has been seen once.
};

thread_local Queue* active = nullptr;

Queue& active_queue() {
  require<Error>(active != nullptr, "the GPU was used with no stream");
  return *active;
}

class Activated {
 public:
  explicit Activated(Queue& queue) : outer_(std::exchange(active, &queue)) {}
  Activated(const Activated&) = delete;
  Activated& operator=(const Activated&) = delete;
  ~Activated() {
    if (!active->owned) active->scratch = {};
    active = outer_;
  }

 private:
  Queue* outer_;
};

Queue& own_queue(int gpu) {
  thread_local std::map<int, Queue> queues;
  Queue& queue = queues[gpu];
  if (queue.owned) return queue;
  queue.gpu = &Gpu::open(gpu);
  // A blocking stream would forbid other threads the default one while a graph is being recorded.
  check(cudaStreamCreateWithFlags(&queue.stream, cudaStreamNonBlocking), "making a stream");
  queue.owned.reset(queue.stream);
  return queue;
}

void await_stream() { check(cudaStreamSynchronize(current_stream()), "running kernels"); }

/// Gives nothing if the recording was spoilt, as it is when another thread waits for the whole GPU.
Replayable record(FunctionRef<void()> body) {
  check(cudaStreamBeginCapture(current_stream(), cudaStreamCaptureModeThreadLocal), "recording a graph");
  bool whole = true;
  try {
    body();
  } catch (...) {  // A fault of the body's own will come again when it is run.
    whole = false;
  }
  cudaGraph_t recorded = nullptr;
  const cudaError_t status = cudaStreamEndCapture(current_stream(), &recorded);
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
  dismiss(status);
  if (!whole || status != cudaSuccess) return nullptr;
  cudaGraphExec_t replayable = nullptr;
  check(cudaGraphInstantiateWithFlags(&replayable, graph.get(), 0), "making a graph");
  return Replayable(replayable);
}

bool graphs_are_wanted() {
  const char* setting = std::getenv("PLAIT_CUDA_GRAPHS");
  return setting == nullptr || std::string_view(setting) != "0";
}

/// A replay would neither check the host's data again nor find it still there.
void refuse_callers_graph() {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  if (!active_queue().owned) check(cudaStreamIsCapturing(current_stream(), &capture), "copying");
  require<Error>(capture == cudaStreamCaptureStatusNone,
                 "this call copies lengths or indices between the host and the GPU, so no CUDA graph can capture it");
}

}  // namespace

const Gpu& current_gpu() { return *active_queue().gpu; }
cudaStream_t current_stream() { return active_queue().stream; }

void run(const Stream& stream, FunctionRef<void()> body) {
  const OnGpu on_gpu(stream.gpu);
  Queue borrowed{.gpu = &Gpu::open(stream.gpu), .stream = static_cast<cudaStream_t>(stream.cuda.value_or(nullptr))};
  const Activated activated(stream.cuda ? borrowed : own_queue(stream.gpu));
  body();
  if (!stream.cuda) await_stream();
}

// The first call with a shape allocates what it needs, the second is recorded, and the rest replay that.
void repeat(std::span<const int64_t> shape, FunctionRef<void()> body) {
  if (!graphs_are_wanted()) return body();
  auto& graphs = active_queue().graphs;
  if (!graphs.contains(shape)) {
    body();
    if (graphs.size() == kMaxGraphs) graphs.clear();
    graphs.try_emplace({shape.begin(), shape.end()});
    return;
  }
  if (!graphs.find(shape)->second) graphs.insert_or_assign({shape.begin(), shape.end()}, record(body));
  const Replayable& graph = graphs.find(shape)->second;
  graph ? check(cudaGraphLaunch(graph.get(), current_stream()), "replaying a graph") : body();
}

Buffer allocate(int64_t bytes) {
  Queue& queue = active_queue();
  queue.graphs.clear();  // They may point into memory that this is to replace.
  const size_t size = std::max<int64_t>(bytes, 1);
  void* data = nullptr;
  const cudaError_t status =
      queue.owned ? cudaMalloc(&data, size) : cudaMallocFromPoolAsync(&data, size, queue.gpu->pool, queue.stream);
  if (status == cudaErrorMemoryAllocation) {
    dismiss(status);
    fail<OutOfMemoryError>("could not allocate ", ByteCount{bytes}, " on the GPU, which has ",
                           ByteCount{available_memory()}, " free");
  }
  check(status, "allocating");
  // cudaFree waits for the kernels that may still be using it.
  if (queue.owned) return {data, bytes, [](void* memory) { dismiss(cudaFree(memory)); }};
  return {data, bytes, [](void* memory) { dismiss(cudaFreeAsync(memory, active->stream)); }};
}

int64_t available_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the free memory");
  return static_cast<int64_t>(free);
}

// From ordinary host memory, the driver has taken the bytes by the time that it returns.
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

void* scratch_bytes(Scratch area, int64_t bytes) {
  Queue& queue = active_queue();
  Buffer& buffer = queue.scratch[static_cast<size_t>(area)];
  if (queue.owned) return ensure_capacity<std::byte>(buffer, bytes, allocate);
  if (buffer.size() < bytes) buffer = allocate(bytes);  // It lasts for one call, so room to grow would be wasted.
  return buffer.data();
}

}  // namespace plait::cuda
