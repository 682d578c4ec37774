#include "plait/core/region.h"

#include <sys/mman.h>
#include <unistd.h>

#include "plait/core/check.h"
#include "plait/core/integers.h"

namespace plait {
namespace {

/// Address space that starts on a huge page, so that moving pages there leaves them whole.
std::byte* map_aligned(int64_t bytes) {
  void* mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require<OutOfMemoryError>(mapped != MAP_FAILED, "could not map ", ByteCount{bytes});
  const auto lead = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(mapped) % kHugePage);
  std::byte* start = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + bytes, kHugePage - lead);
  return start;
}

}  // namespace

Region::~Region() {
  if (data_ != nullptr) munmap(data_, mapped_);
}

void Region::resize(int64_t bytes) {
  if (bytes > mapped_) {
    const int64_t wanted = round_up(bytes + bytes / 4, kHugePage);
    std::byte* start = map_aligned(wanted);
    if (data_ != nullptr && mremap(data_, mapped_, wanted, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED) {
      munmap(start, wanted);
      fail<OutOfMemoryError>("could not map ", ByteCount{wanted});
    }
    data_ = start;
    mapped_ = wanted;
    // In a small region, the unused part of a huge page would be a large share.
    if (wanted >= 8 * kHugePage) madvise(data_, wanted, MADV_HUGEPAGE);
  }
  if (const int64_t kept = round_up(bytes, getpagesize()); kept < used_)
    madvise(data_ + kept, mapped_ - kept, MADV_DONTNEED);
  used_ = bytes;
}

}  // namespace plait
