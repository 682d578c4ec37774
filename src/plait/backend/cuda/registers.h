#pragma once

#include <array>
#include <cstdint>
#include <limits>

namespace plait::cuda {

constexpr int kWarp = 32;
/// What a block may have on every GPU from Ampere on, less some for reductions.
constexpr int kMaxSharedBytes = 98 * 1024;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Bf16 {
  uint16_t bits;
};

struct F16 {
  uint16_t bits;
};

/// 16 bytes, the most that a thread loads or stores at once.
using Quad = std::array<uint32_t, 4>;

}  // namespace plait::cuda
