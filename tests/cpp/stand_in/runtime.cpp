// Streams and graphs. A stream that was not made here is a test's own: its work runs at once, on any memory.

#include <cstring>
#include <deque>
#include <limits>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "plait/core/export.h"
#include "stand_in.h"

struct StandInGraph {
  std::vector<std::function<bool()>> work;
};

struct StandInStream {
  std::deque<std::function<bool()>> work;  // Each returns whether it has finished.
  int gpu = 0;
  size_t done = 0;
};

/// A place in a stream.
struct StandInEvent {
  cudaStream_t stream = nullptr;
  size_t place = 0;
};

/// The tests read this.
struct Tally {
  int64_t graph_launches = 0;
  int64_t bytes_to_host = 0;
  void* last_callers_stream = nullptr;
  int64_t last_gpu = 0;
  int64_t spoilt_captures = 0;  // Of another thread.
};

extern "C" {
PLAIT_API Tally stand_in_tally;
}

namespace stand_in = plait::stand_in;
using stand_in::setting;

namespace {

struct Recording {
  cudaStream_t stream = nullptr;
  StandInGraph graph;
  bool spoilt = false;
};

auto& runtime_mutex = *new (std::nothrow) std::recursive_mutex;
auto& streams = *new (std::nothrow) std::set<cudaStream_t>;
auto& gpu_of_memory = *new (std::nothrow) std::map<const void*, int>;
int64_t launches = 0;
thread_local Recording recording;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local int chosen_gpu = 0;

cudaError_t failed(cudaError_t error) { return last_error = error; }

/// As on a GPU, once a kernel has faulted, all calls fail.
cudaError_t health() {
  return launches > setting("STAND_IN_GOOD_LAUNCHES", launches) ? failed(cudaErrorLaunchFailure) : cudaSuccess;
}

/// For a call that may wait, and so cannot be part of a graph.
cudaError_t unless_recording(plait::FunctionRef<cudaError_t()> call) {
  const std::scoped_lock lock(runtime_mutex);
  if (capture_mode == cudaStreamCaptureModeGlobal && setting("STAND_IN_ANOTHER_THREAD_CAPTURES", 0) != 0) {
    ++stand_in_tally.spoilt_captures;
    return failed(cudaErrorStreamCaptureUnsupported);
  }
  if (recording.stream == nullptr) return health() == cudaSuccess ? call() : health();
  recording.spoilt = true;
  return failed(cudaErrorStreamCaptureUnsupported);
}

/// Returns false if the stream has to wait for another rank. The memory must be open.
bool run_until(StandInEvent event) {
  cudaStream_t stream = event.stream;
  while (streams.contains(stream) && !stream->work.empty() && stream->done < event.place) {
    if (!stream->work.front()()) return false;
    stream->work.pop_front();
    ++stream->done;
  }
  return true;
}

bool try_with_memory_open(plait::FunctionRef<bool()> attempt) {
  bool finished = false;
  stand_in::with_memory_open([&] { finished = attempt(); });
  return finished;
}

/// The rank that is waited for may be another thread, which needs the runtime meanwhile.
void keep_trying(plait::FunctionRef<bool()> attempt) {
  while (!try_with_memory_open(attempt)) {
    runtime_mutex.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    runtime_mutex.lock();
  }
}

cudaError_t query(StandInEvent event) {
  return unless_recording(
      [&] { return try_with_memory_open([&] { return run_until(event); }) ? cudaSuccess : cudaErrorNotReady; });
}

void drain(cudaStream_t stream, size_t place = std::numeric_limits<size_t>::max()) {
  if (streams.contains(stream) && !stream->work.empty()) keep_trying([&] { return run_until({stream, place}); });
}

}  // namespace

cudaError_t stand_in::enqueue(cudaStream_t stream, std::span<const std::byte> arguments, std::function<void()> work) {
  return enqueue_attempts(stream, arguments, [once = std::move(work)] {
    once();
    return true;
  });
}

bool stand_in::runs_at_once(cudaStream_t stream) {
  const std::scoped_lock lock(runtime_mutex);
  return !streams.contains(stream);
}

bool stand_in::is_recording(cudaStream_t stream) { return stream != nullptr && stream == recording.stream; }

cudaError_t stand_in::enqueue_attempts(cudaStream_t stream, std::span<const std::byte> arguments,
                                       std::function<bool()> attempt) {
  const std::scoped_lock lock(runtime_mutex);
  if (health() != cudaSuccess) return health();
  ++launches;
  stand_in_tally.last_gpu = chosen_gpu;
  if (!streams.contains(stream)) {
    stand_in_tally.last_callers_stream = stream;
    keep_trying(attempt);
    return cudaSuccess;
  }
  for (uintptr_t word = 0; arguments.size() >= sizeof word; arguments = arguments.subspan(sizeof word)) {
    std::memcpy(&word, arguments.data(), sizeof word);
    insist(!is_on_host(word), "kernels get no pointer to the host's memory");
  }
  stream == recording.stream ? recording.graph.work.push_back(std::move(attempt))
                             : stream->work.push_back(std::move(attempt));
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "unspecified launch failure" : "the stand-in refused";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = static_cast<int>(setting("STAND_IN_DRIVER", CUDART_VERSION));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (setting("STAND_IN_DRIVER", CUDART_VERSION) < CUDART_VERSION) return failed(cudaErrorInsufficientDriver);
  *count = static_cast<int>(setting("STAND_IN_GPUS", 2));
  return *count > 0 ? cudaSuccess : failed(cudaErrorNoDevice);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  const auto architecture = static_cast<int>(setting("STAND_IN_ARCHITECTURE", 80));
  *properties = {"Stand-in", architecture / 10, architecture % 10, 16, stand_in::total_memory()};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int room, int index) {
  std::snprintf(text, room, "0000:%02X:00.0", index);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  *index = chosen_gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  chosen_gpu = index;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::scoped_lock lock(runtime_mutex);
  *free = stand_in::free_memory();
  *total = stand_in::total_memory();
  return health();
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return unless_recording([&] {
    *data = stand_in::take_memory(bytes);
    gpu_of_memory[*data] = chosen_gpu;
    return *data != nullptr ? cudaSuccess : failed(cudaErrorMemoryAllocation);
  });
}

cudaError_t cudaFree(void* data) {
  return unless_recording([&] {
    for (cudaStream_t stream : std::set(streams)) {
      if (streams.contains(stream) && stream->gpu == gpu_of_memory[data]) drain(stream);
    }
    stand_in::release_memory(data);
    gpu_of_memory.erase(data);
    return cudaSuccess;
  });
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  return unless_recording([&] {
    *data = stand_in::take_pinned_memory(bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaFreeHost(void* data) {
  return unless_recording([&] {
    for (cudaStream_t stream : std::set(streams)) {
      if (streams.contains(stream) && stream->gpu == chosen_gpu) drain(stream);
    }
    stand_in::release_pinned_memory(data);
    return cudaSuccess;
  });
}

cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t, cudaStream_t) {
  return cudaMalloc(data, bytes);
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t) { return cudaFree(data); }

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes, int, cudaStream_t stream) {
  const auto move = [=] { std::memcpy(destination, source, bytes); };
  if (stand_in::is_on_device(destination) && stand_in::is_on_device(source)) return stand_in::enqueue(stream, {}, move);
  return unless_recording([&] {
    if (stand_in::is_pinned(source)) return stand_in::enqueue(stream, {}, move);
    if (stand_in::is_on_device(destination)) {
      const auto* first = static_cast<const std::byte*>(source);
      return stand_in::enqueue(stream, {}, [=, staged = std::vector(first, first + bytes)] {
        std::memcpy(destination, staged.data(), bytes);
      });
    }
    stand_in_tally.bytes_to_host += static_cast<int64_t>(bytes);
    return stand_in::enqueue(stream, {}, move);
  });
}

cudaError_t cudaMemsetAsync(void* destination, int byte, size_t bytes, cudaStream_t stream) {
  return stand_in::enqueue(stream, {}, [=] { std::memset(destination, byte, bytes); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const std::scoped_lock lock(runtime_mutex);
  attributes->device = std::prev(gpu_of_memory.upper_bound(address))->second;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) {
  const std::scoped_lock lock(runtime_mutex);
  streams.insert(*stream = new StandInStream{.gpu = chosen_gpu});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::scoped_lock lock(runtime_mutex);
  streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return unless_recording([&] {
    drain(stream);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return query({stream, std::numeric_limits<size_t>::max()}); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event) {
  return stand_in::enqueue_attempts(stream, {}, [place = *event] { return run_until(place); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  *event = new StandInEvent;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock(runtime_mutex);
  *event = {stream, streams.contains(stream) ? stream->done + stream->work.size() : 0};
  return health();
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(*event); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return unless_recording([&] {
    drain(event->stream, event->place);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = setting("STAND_IN_CALLER_CAPTURES", 0) != 0 ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
  return unless_recording([&] {
    recording.stream = stream;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Recording ended = std::exchange(recording, {});
  if (ended.spoilt) return failed(cudaErrorStreamCaptureUnsupported);
  *graph = new StandInGraph(std::move(ended.graph));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* replayable, cudaGraph_t graph, int) {
  *replayable = new StandInGraph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  const std::scoped_lock lock(runtime_mutex);
  ++stand_in_tally.graph_launches;
  return stand_in::enqueue_attempts(stream, {}, [all = graph->work, done = size_t{0}]() mutable {
    while (done < all.size() && all[done]()) ++done;
    return done == all.size();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
