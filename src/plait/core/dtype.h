#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>

#include "plait/core/export.h"

namespace plait {

enum class DType : uint8_t { f32, bf16, f16, int8, int4, int32, int64, boolean };

constexpr bool is_float(DType dtype) { return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16; }

constexpr int64_t bit_width(DType dtype) {
  switch (dtype) {
    case DType::int4: return 4;
    case DType::int8:
    case DType::boolean: return 8;
    case DType::int64: return 64;
    case DType::bf16:
    case DType::f16: return 16;
    default: return 32;
  }
}

PLAIT_API std::string_view to_string(DType dtype);
PLAIT_API std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace plait
