#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace plait {

/// What this process may use of the machine. `root` is where /proc and /sys are found.
class Machine {
 public:
  explicit Machine(std::filesystem::path root = "/") : root_(std::move(root)) {}

  /// The physical cores that the affinity mask and cgroup quotas allow.
  int usable_cores() const;

  /// The bytes that could be allocated without swapping or passing a cgroup limit.
  int64_t available_memory() const;

  /// What kind of processor it has, in no fixed form.
  std::string processor() const;

 private:
  std::filesystem::path root_;
};

/// The usable cores, as they were at the first call.
int default_threads();

/// $XDG_CACHE_HOME or ~/.cache; empty if neither can be known.
std::filesystem::path user_cache_folder();

}  // namespace plait
