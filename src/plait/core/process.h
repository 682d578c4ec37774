#pragma once

#include "plait/core/check.h"

namespace plait {

/// The process that made an object. A copy inherited through fork has lost its threads and may hold their locks, so it
/// refuses to work and cleans up nothing.
class Process {
 public:
  bool is_this_one() const { return generation_ == forks(); }

  void require_this_one(const char* object) const {
    require<Error>(is_this_one(), "this ", object, " was inherited through fork; make a new one in this process");
  }

 private:
  /// How many forks lie between the first process and this one. Unlike getpid, it costs no system call.
  static int forks();

  int generation_ = forks();
};

}  // namespace plait
