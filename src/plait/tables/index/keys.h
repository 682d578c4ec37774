#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "plait/core/mixing.h"

namespace plait::tables {

/// An id with its bits mixed reversibly: keys are evenly spread, and each belongs to exactly one id.
using Key = uint64_t;

/// Which of `count` equal parts of the 64-bit numbers holds `bits`.
constexpr uint64_t part_of(uint64_t bits, uint64_t count) { return static_cast<__uint128_t>(bits) * count >> 64; }

/// Part of the checkpoint format.
constexpr int owner_of(int64_t id, int ranks) { return static_cast<int>(part_of(mix(id), ranks)); }

inline uint64_t unpredictable_bits() {
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

/// Converts between ids and keys, with a random salt for each table. Without the salt, ids that come in another index's
/// order, as a checkpoint's do, would cluster in one part of this index. No result depends on the salt.
class KeyCodec {
 public:
  Key of(int64_t id) const { return mix(id ^ salt_); }
  int64_t id(Key key) const { return static_cast<int64_t>(unmix(key) ^ salt_); }

  std::vector<int64_t> ids(std::span<const Key> keys) const {
    std::vector<int64_t> ids(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) ids[i] = id(keys[i]);
    return ids;
  }

 private:
  uint64_t salt_ = unpredictable_bits();
};

}  // namespace plait::tables
