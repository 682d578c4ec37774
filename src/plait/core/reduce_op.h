#pragma once

#include <cstdint>

namespace plait {

/// Integers wrap around, and their `avg` rounds towards zero. `max` and `min` propagate NaN. Of booleans, `sum` and
/// `max` are "or", and `prod` and `min` are "and".
enum class ReduceOp : uint8_t { sum, prod, max, min, avg, band, bor, bxor };

}  // namespace plait
