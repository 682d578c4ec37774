#pragma once

#include "bindings.h"
#include "gil.h"
#include "plait/core/interruption.h"

namespace plait::python {

/// Calls `body` without the GIL, giving it a function that reports progress and heeds Ctrl-C.
template <class Body>
auto with_progress(nb::handle on_progress, const Body& body) {
  WithoutGil released;
  const auto heed = [&] { released.briefly_with_gil(raise_pending_signal); };
  const Interruption interruption(heed);
  return body([&](int64_t done, int64_t total) {
    released.briefly_with_gil([&] {
      raise_pending_signal();
      if (!on_progress.is_none()) on_progress(done, total);
    });
  });
}

}  // namespace plait::python
