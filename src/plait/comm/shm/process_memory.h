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

  /// Whether the calling process still lets others read it. One that has changed its user does not.
  static bool is_own_readable();
  /// False if PLAIT_COMM_KERNEL_COPY is 0.
  bool is_readable() const;
  /// `source` is an address in that process. Returns 0, or the error's number.
  int read(std::span<std::byte> out, const std::byte* source) const;

 private:
  int process_;
  uint64_t pid_namespace_;  // In another one, `process_` would name some other process.
  const std::byte* own_address_;
};

}  // namespace plait::comm
