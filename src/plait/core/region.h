#pragma once

#include <cstddef>
#include <cstdint>

namespace plait {

/// Host memory that grows by remapping its pages, so without copying them, and that gives pages back as it shrinks.
class Region {
 public:
  Region() = default;
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }

  /// Keeps the contents, maybe at another address. What it adds is undefined.
  void resize(int64_t bytes);

 private:
  std::byte* data_ = nullptr;
  int64_t used_ = 0;
  int64_t mapped_ = 0;
};

}  // namespace plait
