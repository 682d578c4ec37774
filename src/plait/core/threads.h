#pragma once

#include <cstdint>

#include "plait/core/function_ref.h"

namespace plait {

constexpr int kMaxThreads = 1024;

/// Runs `body` on this thread while a team of `threads`, this one included, stands by for its `parallel_for` calls.
///
/// Entering an OpenMP region costs system calls, which would rival a small model's matmuls, so a team stays in one
/// region for as long as `body` runs. Inside another team it just calls `body`. A thread that was forked works alone.
void with_threads(int threads, FunctionRef<void()> body);

/// How many threads a `parallel_for` called from here would use.
int thread_count();

/// Calls `task(i)` once for each i in [0, count), and rethrows the first exception.
///
/// Each thread starts on its own run of consecutive indices, so it streams through memory, then helps the others.
void parallel_for(int64_t count, FunctionRef<void(int64_t)> task);

}  // namespace plait
