#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "plait/core/function_ref.h"
#include "plait/core/output_file.h"

namespace plait::tables {

/// A log of records of one size, in a scratch file. A record is never changed: it is released, and a new one appended.
///
/// The file is a sequence of extents. The log fills one extent at a time, and reuses an extent whose records are all
/// released. So compaction is appending an extent's live records once more.
class DiskTier {
 public:
  DiskTier(std::filesystem::path path, int64_t record_bytes);
  ~DiskTier();

  const std::filesystem::path& path() const { return file_.path(); }
  int64_t bytes() const { return std::ssize(extents_) * extent_records_ * record_bytes_; }

  /// Appends `count` records, or none if it fails, and returns their numbers. `fill(i, bytes)` makes the records on
  /// several threads.
  std::vector<uint32_t> append(int64_t count, FunctionRef<void(int64_t, std::byte*)> fill);
  /// Calls `take(i, bytes)` on several threads.
  void read(std::span<const uint32_t> records, FunctionRef<void(int64_t, const std::byte*)> take) const;
  void release(uint32_t record);

  /// Consecutive records, live or not.
  struct RecordRange {
    uint32_t first = 0;
    int64_t count = 0;
    int64_t live = 0;
    const std::byte* bytes = nullptr;
  };
  /// An extent to compact, while the file is more than twice its live records. The result is valid until the next call.
  std::optional<RecordRange> next_to_compact();

  /// Grows with each extent that the log fills.
  int64_t position() const { return extents_begun_; }
  /// Reads, in order, at least all that was appended since the log was at `position`.
  void scan(int64_t position, FunctionRef<void(const RecordRange&)> visit);
  /// The most records that such a scan reads.
  int64_t records_since(int64_t position) const {
    return std::min(extents_begun_ - position + 1, std::ssize(extents_)) * extent_records_;
  }
  /// Reads only these live records, in order, and visits each as a range of its own.
  void pick(std::vector<uint32_t> records, FunctionRef<void(const RecordRange&)> visit) const;

 private:
  struct Extent {
    int64_t serial = 0;
    int32_t written = 0;
    int32_t live = 0;
  };

  int64_t extent_with_room();
  void free_if_dead(int64_t extent);
  void close_open_extent();
  RecordRange read_extent(int64_t extent);

  OutputFile file_;
  int64_t record_bytes_;
  int64_t extent_records_;
  std::vector<Extent> extents_;
  std::set<int64_t> free_;
  std::optional<int64_t> open_;
  int64_t extents_begun_ = 0;
  int64_t live_ = 0;
  int64_t cursor_ = 0;
  std::vector<std::byte> extent_bytes_;
};

}  // namespace plait::tables
