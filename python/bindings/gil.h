#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

namespace plait::python {

/// Releases the GIL for a scope.
///
/// Python before 3.14 ends a daemon thread that asks for the GIL during exit by unwinding its stack, which aborts the
/// process if it meets a destructor. Such a thread stays here instead, until the process has gone.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { reacquire(); }

  /// Calls `body` with the GIL held.
  template <class Body>
  void briefly_with_gil(const Body& body) {
    reacquire();
    const struct Release {
      PyThreadState*& state;
      ~Release() { state = PyEval_SaveThread(); }
    } release{state_};
    body();
  }

 private:
  void reacquire() const {
    try {
      PyEval_RestoreThread(state_);
    } catch (const abi::__forced_unwind&) {
      while (true) pause();
    }
  }

  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace plait::python
