#pragma once

#include "plait/comm/comm.h"

namespace plait::comm {

/// What a Work stands for.
class Pending {
 public:
  Pending() = default;
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  virtual ~Pending() = default;

  virtual void wait() = 0;
  virtual bool done() = 0;
  virtual int source() { return kAnyRank; }
};

}  // namespace plait::comm
