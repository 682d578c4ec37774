#pragma once

// What the stand-in's parts share.

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <span>

#include "cuda_runtime.h"
#include "plait/core/function_ref.h"

namespace plait::stand_in {

/// Stops the program for what would be undefined on a GPU.
inline void insist(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "The GPU's stand-in requires that %s.\n", rule);
  std::abort();
}

/// A number from the environment, by which tests describe the machine.
inline int64_t setting(const char* name, int64_t usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoll(text, nullptr, 10) : usual;
}

/// Queues `work`, which is run only when something waits for it. No `arguments` may point into the host's memory.
cudaError_t enqueue(cudaStream_t stream, std::span<const std::byte> arguments, std::function<void()> work);
/// The same for work that waits for another rank. The stream tries it again and again, until it returns true.
cudaError_t enqueue_attempts(cudaStream_t stream, std::span<const std::byte> arguments, std::function<bool()> attempt);
/// Whether the stream is a test's own, whose work runs at once.
bool runs_at_once(cudaStream_t stream);
bool is_recording(cudaStream_t stream);

// The device's memory starts as NaN, ends at a guard page, is never reused, and is open only while work runs.

void* take_memory(size_t bytes);
void release_memory(void* data);
size_t total_memory();
size_t free_memory();
bool is_on_device(const void* address);
bool is_on_host(uintptr_t address);
void with_memory_open(FunctionRef<void()> work);

// Pinned memory also starts as NaN. Both sides can reach it at any time.

void* take_pinned_memory(size_t bytes);
void release_pinned_memory(void* data);
bool is_pinned(const void* address);

// A block's threads are fibers. Each warp runs as far as the next block barrier before another starts.

struct Place {
  int block = 0;
  int thread = 0;
  int warp_barriers = 0;  // How many the warp has passed since the block's last barrier.
};

extern Place running;

void run_block(int block, int threads, FunctionRef<void()> kernel);
void warp_barrier();
void block_barrier();

}  // namespace plait::stand_in
