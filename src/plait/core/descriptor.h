#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace plait {

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }

  /// How many bytes it read, which is fewer only at the end of the file; or -1, with errno set.
  int64_t read(int64_t offset, std::span<std::byte> bytes) const {
    int64_t done = 0;
    while (done < std::ssize(bytes)) {
      const int64_t got = pread(number_, &bytes[done], bytes.size() - done, offset + done);
      if (got == 0) break;
      if (got < 0 && errno != EINTR) return -1;
      if (got > 0) done += got;
    }
    return done;
  }

 private:
  int number_;
};

}  // namespace plait
