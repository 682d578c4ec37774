#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace plait {

/// XXH64 with seed 0, of bytes that come in any number of pieces.
class Checksum {
 public:
  static uint64_t of(std::string_view bytes);

  Checksum();

  void add(std::span<const std::byte> bytes);
  uint64_t value() const;

 private:
  static constexpr size_t kStripe = 32;

  void add_stripes(std::span<const std::byte> stripes);

  std::array<uint64_t, 4> lanes_;
  std::array<std::byte, kStripe> rest_{};
  uint64_t length_ = 0;
};

}  // namespace plait
