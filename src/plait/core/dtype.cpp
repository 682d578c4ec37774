#include "plait/core/dtype.h"

#include <array>
#include <ostream>

namespace plait {

std::string_view to_string(DType dtype) {
  constexpr std::array kNames{"f32",   "bf16",  "f16",    "int8",   "int4",   "int32", "int64", "bool", "f64",
                              "int16", "uint8", "uint16", "uint32", "uint64", "e4m3",  "e5m2",  "e8m0"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }

}  // namespace plait
