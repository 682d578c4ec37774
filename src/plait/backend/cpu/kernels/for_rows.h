#pragma once

#include <algorithm>

#include "plait/core/integers.h"
#include "plait/core/threads.h"

namespace plait::cpu::PLAIT_ISA {

/// Calls `body(row)` for each row, across threads when there is enough work to pay for handing it out.
template <class Body>
void for_rows(int64_t rows, int64_t elements_per_row, const Body& body) {
  constexpr int64_t kElementsPerTask = 4096;
  const int64_t tasks = std::min(rows, ceil_div(rows * elements_per_row, kElementsPerTask));
  parallel_for(tasks, [&](int64_t task) {
    const Interval mine = share(rows, tasks, task);
    for (int64_t row = mine.begin; row < mine.end; ++row) body(row);
  });
}

}  // namespace plait::cpu::PLAIT_ISA
