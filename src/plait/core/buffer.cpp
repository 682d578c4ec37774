#include "plait/core/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "plait/core/check.h"
#include "plait/core/integers.h"

namespace plait {

Buffer allocate_host(int64_t bytes) {
  const int64_t alignment = bytes >= kHugePage ? kHugePage : kCacheLine;
  void* data = nullptr;
  const int status = posix_memalign(&data, alignment, std::max<int64_t>(bytes, 1));
  require<OutOfMemoryError>(status == 0, "could not allocate ", ByteCount{bytes});
  // Only advice: it saves page faults while loading, and TLB misses afterwards.
  if (alignment == kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
  return {data, bytes, std::free};
}

Buffer allocate_zeroed(int64_t bytes) {
  if (bytes < 8 * kKiB) {
    void* data = std::calloc(bytes, 1);
    require<OutOfMemoryError>(data != nullptr, "could not allocate ", ByteCount{bytes});
    return {data, bytes, std::free};
  }
  // The mapping's length goes in front of the data.
  void* mapped =
      mmap(nullptr, kCacheLine + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  require<OutOfMemoryError>(mapped != MAP_FAILED, "could not allocate ", ByteCount{bytes});
  *static_cast<int64_t*>(mapped) = kCacheLine + bytes;
  return {static_cast<std::byte*>(mapped) + kCacheLine, bytes, [](void* data) {
            void* start = static_cast<std::byte*>(data) - kCacheLine;
            munmap(start, *static_cast<int64_t*>(start));
          }};
}

}  // namespace plait
