#pragma once

// Memory, streams and graphs. Every function acts on the stream of the enclosing call of `run` on this thread.

#include <memory>
#include <span>

#include "plait/backend/cuda/gpus.h"
#include "plait/core/buffer.h"
#include "plait/core/function_ref.h"
#include "plait/core/tensor.h"

namespace plait::cuda {

// As in Backend:
void run(const Stream& stream, FunctionRef<void()> body);
void repeat(std::span<const int64_t> shape, FunctionRef<void()> body);
/// On a caller's stream, the memory must be released within the same `run`.
Buffer allocate(int64_t bytes);
int64_t available_memory();
void queue_copy(void* destination, const void* source, int64_t bytes);
void read_back(void* destination, const void* source, int64_t bytes);

/// Unlike that of `allocate` on a caller's stream, this memory may outlast `run`.
Buffer allocate_lasting(int64_t bytes);
/// Host memory that kernels can reach. A copy to or from it is still pending when `queue_copy` returns.
Buffer allocate_pinned(int64_t bytes);
void queue_zeros(void* memory, int64_t bytes);
void await_stream();

std::shared_ptr<void> make_stream();
std::shared_ptr<void> make_event();
void record_event(void* event);
void follow_event(void* event);

const Gpu& current_gpu();
cudaStream_t current_stream();
/// How often `repeat` has had to forget the stream's recorded calls.
int64_t graph_discards();
/// Throws if the caller is capturing a graph. A replay would not check the host's data again, and that data may be gone
/// by then.
void refuse_callers_graph();
/// Whether a kernel may start before the one ahead of it has ended. On a caller's stream, that one may not be Plait's.
bool kernels_may_overlap();

/// Scratch memory lasts from one launch to the next few. A call that needs two buffers at once uses two areas.
enum class ScratchArea : uint8_t { first, second, third, blas };

void* scratch_bytes(ScratchArea area, int64_t bytes);

template <class T>
T* scratch(ScratchArea area, int64_t count) {
  return static_cast<T*>(scratch_bytes(area, count * static_cast<int64_t>(sizeof(T))));
}

}  // namespace plait::cuda
