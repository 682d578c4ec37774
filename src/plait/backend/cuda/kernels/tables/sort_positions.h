#pragma once

#include <array>
#include <cstdint>

namespace plait::cuda {

struct KeyedPositions {
  uint32_t* keys = nullptr;
  uint32_t* positions = nullptr;
};

struct PositionSortScratch {
  static constexpr int64_t kMaxBlocks = 128;
  static constexpr int kDigitBits = 9;
  static constexpr int64_t kCounts = kMaxBlocks << kDigitBits;

  std::array<KeyedPositions, 2> turns;
  uint32_t* counts = nullptr;
};

/// Sorts [0, count) by their keys, which are below `count`. Equal keys keep their order. Returns one of the `turns`.
KeyedPositions sort_positions(const uint32_t* keys, int64_t count, const PositionSortScratch& scratch);

}  // namespace plait::cuda
