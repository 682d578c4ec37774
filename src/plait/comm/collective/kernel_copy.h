#pragma once

#include "plait/comm/collective/call_layout.h"
#include "plait/comm/collective/rounds.h"

namespace plait::comm {

/// Runs a large collective that only moves data by having the kernel copy each block from its sender's ordinary memory:
/// one copy, where staging takes two. The system may refuse at any time. All ranks then learn of it in the same round,
/// and stage that call and every later one.
///
/// Ranks only ever read each other. A write could land in memory that a rank had freed after giving up on the call.
class KernelCopy {
 public:
  KernelCopy(Group& group, Watchdog& watchdog, Rounds& rounds)
      : group_(group), watchdog_(watchdog), rounds_(rounds), heap_(Heap::of_this_process()) {}

  /// Call this before the round begins.
  void publish_input(const CallLayout& layout);
  /// Returns whether it moved the data. All ranks get the same answer.
  bool try_run(const CallLayout& layout);

 private:
  bool applies_to(const CallLayout& layout) const;
  bool read_blocks(const CallLayout& layout);
  bool all_have_read(bool has_read);

  Group& group_;
  Watchdog& watchdog_;
  Rounds& rounds_;
  Heap& heap_;
  bool was_refused_ = false;
};

}  // namespace plait::comm
