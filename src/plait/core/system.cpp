#include "plait/core/system.h"

#include <dlfcn.h>
#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "plait/core/check.h"
#include "plait/core/integers.h"

namespace plait {
namespace {

namespace fs = std::filesystem;

/// The number that follows `skipped` other words, if any: an unlimited cgroup says "max" or -1 instead.
std::optional<int64_t> read_number(const fs::path& file, int skipped = 0) {
  std::ifstream in(file);
  for (std::string word; skipped > 0; --skipped) in >> word;
  int64_t value = 0;
  return in >> value && value >= 0 ? std::optional(value) : std::nullopt;
}

std::optional<int64_t> read_field(const fs::path& file, const std::string& name) {
  std::ifstream in(file);
  int64_t value = 0;
  for (std::string word; in >> word;) {
    if (word == name && in >> value) return value;
  }
  return std::nullopt;
}

/// Every cgroup folder, version 1 or 2, whose limits on `controller` bind this process: its own and all above.
std::vector<fs::path> cgroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream in(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(in, id, ':') && std::getline(in, controllers, ':') && std::getline(in, path)) {
    const bool listed = concat(',', controllers, ',').find(concat(',', controller, ',')) != std::string::npos;
    if (!listed && !controllers.empty()) continue;
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

int numa_node(const fs::path& cpu_folder) {
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(cpu_folder, missing)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("node")) return std::stoi(name.substr(4));
  }
  return 0;
}

}  // namespace

std::vector<std::vector<int>> Machine::cores() const {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  std::map<std::pair<int, int64_t>, std::vector<int>> by_node_and_core;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (known && !CPU_ISSET(cpu, &allowed)) continue;
    const fs::path folder = root_ / concat("sys/devices/system/cpu/cpu", cpu);
    const auto first_sibling = read_number(folder / "topology/thread_siblings_list");
    if (known || first_sibling) by_node_and_core[{numa_node(folder), first_sibling.value_or(cpu)}].push_back(cpu);
  }
  std::vector<std::vector<int>> cores;
  cores.reserve(by_node_and_core.size());
  for (auto& [place, cpus] : by_node_and_core) cores.push_back(std::move(cpus));
  return cores;
}

std::vector<int> Machine::numa_nodes() const {
  std::vector<int> nodes;
  for (const std::vector<int>& core : cores()) {
    const int node = numa_node(root_ / concat("sys/devices/system/cpu/cpu", core.front()));
    if (nodes.empty() || nodes.back() != node) nodes.push_back(node);
  }
  return nodes;
}

int Machine::usable_cores() const {
  int64_t count = std::ssize(cores());
  const auto limit = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period && *period > 0) count = std::min(count, *quota / *period);
  };
  for (const fs::path& group : cgroups(root_, "cpu")) {
    limit(read_number(group / "cpu.max"), read_number(group / "cpu.max", 1));
    limit(read_number(group / "cpu.cfs_quota_us"), read_number(group / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

int64_t Machine::available_memory() const { return std::min(free_memory(), free_address_space()); }

int64_t Machine::free_address_space() const {
  int64_t available = std::numeric_limits<int64_t>::max();
  for (const auto& [resource, usage] : {std::pair(RLIMIT_AS, "VmSize:"), {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || !std::in_range<int64_t>(limit.rlim_cur)) continue;
    const int64_t used = read_field(root_ / "proc/self/status", usage).value_or(0) * kKiB;
    available = std::min(available, static_cast<int64_t>(limit.rlim_cur) - used);
  }
  return std::max<int64_t>(available, 0);
}

int64_t Machine::free_memory() const {
  const auto free_kib = read_field(root_ / "proc/meminfo", "MemAvailable:");
  int64_t available = free_kib ? *free_kib * kKiB : std::numeric_limits<int64_t>::max();
  for (const fs::path& group : cgroups(root_, "memory")) {
    const auto limit = [&](const char* limit_file, const char* usage_file, const std::string& prefix) {
      const auto bytes = read_number(group / limit_file);
      if (!bytes) return;
      // Usage counts cached files, which the kernel gives back on demand.
      const int64_t cached = read_field(group / "memory.stat", prefix + "inactive_file").value_or(0) +
                             read_field(group / "memory.stat", prefix + "active_file").value_or(0);
      const int64_t used = std::max<int64_t>(read_number(group / usage_file).value_or(0) - cached, 0);
      available = std::min(available, *bytes - used);
    };
    limit("memory.max", "memory.current", "");
    limit("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return std::max<int64_t>(available, 0);
}

std::string Machine::processor() const {
  std::ifstream in(root_ / "proc/cpuinfo");
  std::string description;
  for (std::string line; std::getline(in, line) && !line.empty();) {
    if (line.starts_with("model") || line.starts_with("cache size") || line.starts_with("CPU part"))
      description += line;
  }
  return description;
}

fs::path user_cache_folder() {
  const auto folder_in = [](const char* variable) {
    const char* value = std::getenv(variable);
    return value != nullptr && value[0] == '/' ? fs::path(value) : fs::path();
  };
  if (!folder_in("XDG_CACHE_HOME").empty()) return folder_in("XDG_CACHE_HOME");
  return folder_in("HOME").empty() ? fs::path() : folder_in("HOME") / ".cache";
}

int default_threads() {
  static const int kThreads = Machine().usable_cores();
  return kThreads;
}

fs::path beside_this_library(const char* name) {
  Dl_info self{};
  dladdr(reinterpret_cast<const void*>(&beside_this_library), &self);
  return fs::absolute(self.dli_fname).replace_filename(name);
}

}  // namespace plait
