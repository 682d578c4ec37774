#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "plait/core/descriptor.h"

namespace plait {

/// Throws DiskError with errno's reason. `action` follows "cannot".
[[noreturn]] void fail_on_disk(const char* action, const std::filesystem::path& path);

/// A new file, which any thread may write and read. It never replaces another. Failures throw DiskError.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }

  void write(int64_t offset, std::span<const std::byte> bytes) const;
  void truncate(int64_t bytes) const;
  /// Makes its contents survive a power loss.
  void sync() const;

  /// Turns off reading ahead.
  void expect_scattered_reads() const;
  void read(int64_t offset, std::span<std::byte> bytes) const;

  static constexpr int64_t kMaxScattered = 128;
  /// Fills `pieces` with equal pieces from these offsets. The disk works on all of them at once.
  void read_scattered(std::span<const int64_t> offsets, std::span<std::byte> pieces) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
};

}  // namespace plait
