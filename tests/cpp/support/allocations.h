#pragma once

#include <cstdint>

namespace plait::test {

/// How often this program's own code, Plait included, has allocated so far.
int64_t allocation_count();

}  // namespace plait::test
