#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace plait::comm {

/// Lets a neighbour have the kernel copy from a process's ordinary memory. Containers and Yama may forbid that, so it
/// is only ever a short cut. It is plain data, for shared memory.
class ProcessMemory {
 public:
  /// Makes this object stand for the calling process.
  void publish();

  /// Has the kernel copy from the address `source` in another process to this one. Returns whether it did, which it
  /// never does if either process has set PLAIT_COMM_KERNEL_COPY to 0.
  bool read(const ProcessMemory& from, std::span<std::byte> out, const std::byte* source) const;

 private:
  int process_;
  uint64_t pid_namespace_;  // In another one, `process_` would name some other process.
};

}  // namespace plait::comm
