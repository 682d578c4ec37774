#include "plait/core/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "plait/core/check.h"
#include "plait/core/integers.h"

namespace plait {

Buffer allocate_host(int64_t bytes) {
  constexpr int64_t kHugePage = 2 * kMiB;
  const int64_t alignment = bytes >= kHugePage ? kHugePage : kCacheLine;
  void* data = nullptr;
  const int status = posix_memalign(&data, alignment, std::max<int64_t>(bytes, 1));
  require<OutOfMemoryError>(status == 0, "could not allocate ", ByteCount{bytes});
  // Only advice: it saves page faults while loading, and TLB misses afterwards.
  if (alignment == kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
  return {data, bytes, std::free};
}

}  // namespace plait
