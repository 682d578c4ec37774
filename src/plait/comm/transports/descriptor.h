#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "plait/comm/call.h"
#include "plait/core/check.h"

namespace plait::comm {

/// Passes on a system call's result, or throws CommError if it is negative. `purpose` follows "could not".
template <class Result>
Result checked(Result result, const char* purpose) {
  if (result < 0) fail<CommError>("could not ", purpose, ": ", std::generic_category().message(errno));
  return result;
}

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }

 private:
  int number_;
};

}  // namespace plait::comm
