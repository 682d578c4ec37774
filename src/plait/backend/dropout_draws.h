#pragma once

#include <array>
#include <cstdint>

#include "plait/core/random.h"

namespace plait {

/// The random bits of one query's dropout, the same on every device.
class DropoutDraws {
 public:
  DropoutDraws() = default;

  constexpr DropoutDraws(uint64_t seed, uint64_t offset, int64_t batch, int64_t head, int64_t query) : keys_() {
    const auto word = [](auto value) { return static_cast<uint32_t>(value); };
    const auto stream = random_bits(seed, {word(offset), word(offset >> 32), word(batch), word(head)});
    const auto bits =
        random_bits(uint64_t{stream[0]} << 32 | stream[1], {stream[2], stream[3], word(query), word(query >> 32)});
    keys_ = {bits[0], bits[1], bits[2]};
  }

  /// A weight is dropped if its draw is below this.
  static constexpr uint32_t threshold(float chance) { return static_cast<uint32_t>(chance * 0x1p32); }

  /// The draw for a key, or for each of a vector of keys. Running Philox for each would cost more than attention does.
  /// Two rounds of a 32-bit hash, keyed by Philox's output, do as well.
  template <class Words>
  [[gnu::always_inline]] constexpr Words at(Words key) const {
    Words bits = key ^ keys_[0];
    bits = (bits ^ bits >> 16) * 0x7FEB352D + keys_[1];
    return (bits ^ bits >> 15) * 0x846CA68B + keys_[2];
  }

 private:
  std::array<uint32_t, 3> keys_;
};

}  // namespace plait
