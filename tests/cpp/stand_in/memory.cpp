#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <new>

#include "plait/core/integers.h"
#include "stand_in.h"

namespace plait::stand_in {
namespace {

constexpr size_t kAddresses = size_t{1} << 42;
const int64_t kPageBytes = sysconf(_SC_PAGESIZE);

auto* const kArena =
    static_cast<std::byte*>(mmap(nullptr, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
size_t addresses_used = kPageBytes;
size_t bytes_taken = 0;
// Never destroyed, since an engine may be running while the process exits.
auto& pages_of = *new (std::nothrow) std::map<void*, std::span<std::byte>>;
auto& pinned_bytes_of = *new (std::nothrow) std::map<const std::byte*, size_t>;

void protect(std::span<std::byte> pages, int access) {
  insist(mprotect(pages.data(), pages.size(), access) == 0, "pages can be protected");
}

}  // namespace

size_t total_memory() { return setting("STAND_IN_MEMORY", 1024 * kMiB); }
size_t free_memory() { return total_memory() - std::min(bytes_taken, total_memory()); }

void* take_memory(size_t bytes) {
  const std::span pages(kArena + addresses_used, round_up(bytes, kPageBytes));
  if (pages.size() > free_memory()) return nullptr;
  addresses_used += pages.size() + kPageBytes;
  insist(addresses_used < kAddresses, "addresses do not run out");
  bytes_taken += pages.size();
  protect(pages, PROT_READ | PROT_WRITE);
  std::memset(pages.data(), 0xFF, std::min<size_t>(pages.size(), 4 * kMiB));
  protect(pages, PROT_NONE);
  void* data = pages.last(round_up(bytes, 256)).data();
  pages_of.emplace(data, pages);
  return data;
}

void release_memory(void* data) {
  const auto entry = pages_of.extract(data);
  insist(!entry.empty(), "only what was allocated is freed");
  madvise(entry.mapped().data(), entry.mapped().size(), MADV_DONTNEED);
  bytes_taken -= entry.mapped().size();
}

bool is_on_device(const void* address) { return kArena <= address && address < kArena + kAddresses; }

void* take_pinned_memory(size_t bytes) {
  auto* data = new std::byte[bytes];
  std::memset(data, 0xFF, bytes);
  pinned_bytes_of.emplace(data, bytes);
  return data;
}

void release_pinned_memory(void* data) {
  insist(pinned_bytes_of.erase(static_cast<std::byte*>(data)) == 1, "only what was pinned is freed");
  delete[] static_cast<std::byte*>(data);
}

bool is_pinned(const void* address) {
  const auto after = pinned_bytes_of.upper_bound(static_cast<const std::byte*>(address));
  return after != pinned_bytes_of.begin() && address <= std::prev(after)->first + std::prev(after)->second;
}

// NOLINTBEGIN(performance-no-int-to-ptr): it may not be a pointer at all.
bool is_on_host(uintptr_t address) {
  unsigned char resident = 0;
  return address >> 44 != 0 && address >> 48 == 0 && !is_on_device(reinterpret_cast<void*>(address)) &&
         !is_pinned(reinterpret_cast<void*>(address)) &&
         mincore(reinterpret_cast<void*>(address / kPageBytes * kPageBytes), 1, &resident) == 0;
}
// NOLINTEND(performance-no-int-to-ptr)

void with_memory_open(FunctionRef<void()> work) {
  for (const auto& [data, pages] : pages_of) protect(pages, PROT_READ | PROT_WRITE);
  work();
  for (const auto& [data, pages] : pages_of) protect(pages, PROT_NONE);
}

}  // namespace plait::stand_in
