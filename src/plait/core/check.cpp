#include "plait/core/check.h"

#include <array>
#include <iomanip>

namespace plait {

std::ostream& operator<<(std::ostream& out, ByteCount count) {
  constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(count.bytes);
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return out << concat(std::setprecision(4), amount) << ' ' << kUnits[unit];
}

}  // namespace plait
