#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>

#include "plait/core/export.h"

namespace plait {

/// Models and operators take the types up to `boolean`. The rest are for collectives and MXFP8.
enum class DType : uint8_t {
  f32,
  bf16,
  f16,
  int8,
  int4,
  int32,
  int64,
  boolean,
  f64,
  int16,
  uint8,
  uint16,
  uint32,
  uint64,
  e4m3,
  e5m2,
  e8m0
};

/// Whether it is one of the float types that kernels compute in.
constexpr bool is_float(DType dtype) { return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16; }

constexpr int64_t bit_width(DType dtype) {
  using enum DType;
  if (dtype == f32 || dtype == int32 || dtype == uint32) return 32;
  if (dtype == bf16 || dtype == f16 || dtype == int16 || dtype == uint16) return 16;
  if (dtype == f64 || dtype == int64 || dtype == uint64) return 64;
  return dtype == int4 ? 4 : 8;
}

PLAIT_API std::string_view to_string(DType dtype);
PLAIT_API std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace plait
