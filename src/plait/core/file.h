#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "plait/core/descriptor.h"

namespace plait {

/// A checkpoint's file, open for reading from any thread. Failures throw CheckpointError.
///
/// It reads rather than maps: a mapped file counts as the process's memory, and kills it on an I/O error.
class File {
 public:
  explicit File(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }

  void read(int64_t offset, int64_t bytes, void* destination) const;
  std::string read(int64_t offset, int64_t bytes) const;

  /// Throws if Git left a pointer here in place of the contents.
  void reject_lfs_pointer() const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  int64_t size_ = 0;
};

}  // namespace plait
