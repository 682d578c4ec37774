#pragma once

#include <span>

#include "plait/core/integers.h"
#include "plait/core/threads.h"

namespace plait::tables {

/// Calls `body(run)` across threads, for runs of about `length` that cover [0, count).
template <class Body>
void for_runs(int64_t count, int64_t length, const Body& body) {
  const int64_t runs = ceil_div(count, length);
  parallel_for(runs, [&](int64_t run) { body(share(count, runs, run)); });
}

constexpr int64_t kKeysPerRun = 2048;

/// Finding an id costs about as much as adding this many floats.
constexpr int64_t kElementsPerId = 32;

/// How many rows of this width are worth a task.
constexpr int64_t rows_per_run(int64_t width) { return std::clamp<int64_t>(65536 / width, 1, kKeysPerRun); }

/// Calls `body(run of bags)` across threads, for runs with about the same number of members.
template <class Body>
void for_bag_runs(std::span<const uint32_t> starts, int64_t dim, const Body& body) {
  const int64_t bags = std::ssize(starts) - 1;
  const int64_t runs = std::min(bags, starts.back() / rows_per_run(dim) + 1);
  const auto first_of = [&](int64_t run) {
    return run == runs ? bags : std::ranges::lower_bound(starts, starts.back() * run / runs) - starts.begin();
  };
  parallel_for(runs, [&](int64_t run) { body(Interval{first_of(run), first_of(run + 1)}); });
}

template <class Range>
auto slice(Range&& range, Interval run) {
  return std::span(range).subspan(run.begin, run.size());
}

}  // namespace plait::tables
