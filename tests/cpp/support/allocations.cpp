#include "allocations.h"

#include <atomic>
#include <cstddef>

namespace {
std::atomic<int64_t> allocations = 0;
}

int64_t plait::test::allocation_count() { return allocations; }

// The linker's --wrap chooses these names. _Znwm is operator new.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {
void* __real__Znwm(size_t bytes);
int __real_posix_memalign(void** place, size_t alignment, size_t bytes);

void* __wrap__Znwm(size_t bytes) {
  ++allocations;
  return __real__Znwm(bytes);
}

int __wrap_posix_memalign(void** place, size_t alignment, size_t bytes) {
  ++allocations;
  return __real_posix_memalign(place, alignment, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
