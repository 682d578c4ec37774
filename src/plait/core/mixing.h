#pragma once

#include <cstdint>

namespace plait {

/// SplitMix64's finaliser.
constexpr uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

constexpr uint64_t unmix(uint64_t x) {
  x = (x ^ x >> 31 ^ x >> 62) * 0x319642B2D24D8EC3;
  x = (x ^ x >> 27 ^ x >> 54) * 0x96DE1B173F119089;
  return x ^ x >> 30 ^ x >> 60;
}

static_assert(unmix(mix(0x0123456789ABCDEF)) == 0x0123456789ABCDEF);

}  // namespace plait
