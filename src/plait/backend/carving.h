#pragma once

#include <cstddef>
#include <cstdint>

#include "plait/core/integers.h"

namespace plait {

/// Cuts one allocation into aligned arrays. Without memory, it only adds up their sizes.
class Carver {
 public:
  explicit Carver(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    constexpr int64_t kAlignment = 128;
    std::byte* first = memory_ != nullptr ? memory_ + bytes_ : nullptr;
    bytes_ += round_up(count * int64_t{sizeof(T)}, kAlignment);
    return reinterpret_cast<T*>(first);
  }

  int64_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  int64_t bytes_ = 0;
};

}  // namespace plait
