#pragma once

#include <utility>

#include "plait/core/function_ref.h"

namespace plait {

/// While it lives, this thread's long waits call `check` now and then, which throws to end them. So Ctrl-C gets in.
class Interruption {
 public:
  explicit Interruption(FunctionRef<void()> check) : check_(check), outer_(std::exchange(innermost(), this)) {}
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption() { innermost() = outer_; }

  static void heed() {
    if (innermost() != nullptr) innermost()->check_();
  }

 private:
  static const Interruption*& innermost() {
    thread_local const Interruption* current = nullptr;
    return current;
  }

  FunctionRef<void()> check_;
  const Interruption* outer_;
};

}  // namespace plait
