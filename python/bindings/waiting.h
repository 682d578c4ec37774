#pragma once

#include "bindings.h"
#include "gil.h"
#include "plait/core/interruption.h"

namespace plait::python {

/// Runs without the GIL, which the body's long waits take now and then to let Ctrl-C in, and to call `check`.
template <class Body>
auto interruptibly(const Body& body, FunctionRef<void()> check = [] {}) {
  WithoutGil released;
  const auto heed = [&] {
    released.briefly_with_gil([&] {
      raise_pending_signal();
      check();
    });
  };
  const Interruption interruption(heed);
  return body();
}

}  // namespace plait::python
