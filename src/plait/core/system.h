#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace plait {

/// What this process may use of the machine. `root` is where /proc and /sys are found.
class Machine {
 public:
  explicit Machine(std::filesystem::path root = "/") : root_(std::move(root)) {}

  /// The CPUs of each physical core that the affinity mask allows, those of one NUMA node together.
  std::vector<std::vector<int>> cores() const;

  /// The NUMA nodes of those cores, in order.
  std::vector<int> numa_nodes() const;

  /// The physical cores that the affinity mask and cgroup quotas allow.
  int usable_cores() const;

  /// The bytes that could be written without swapping or passing a cgroup limit. Other processes draw on them too.
  int64_t free_memory() const;

  /// The bytes that `ulimit -v` and `-d` let this process map beyond what it has, written or not.
  int64_t free_address_space() const;

  /// The bytes that could be allocated and used: the lesser of those two.
  int64_t available_memory() const;

  /// What kind of processor it has, in no fixed form.
  std::string processor() const;

 private:
  std::filesystem::path root_;
};

/// The usable cores, as they were at the first call.
int default_threads();

/// Tells the core that this thread is spinning.
inline void spin_once() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// $XDG_CACHE_HOME or ~/.cache; empty if neither can be known.
std::filesystem::path user_cache_folder();

/// A file in the folder of the library that holds this code, where its modules are installed.
std::filesystem::path beside_this_library(const char* name);

}  // namespace plait
