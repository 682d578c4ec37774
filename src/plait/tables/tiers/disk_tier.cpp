#include "plait/tables/tiers/disk_tier.h"

#include <array>

#include "plait/core/buffer.h"
#include "plait/core/check.h"
#include "plait/tables/runs.h"

namespace plait::tables {
namespace {

constexpr int64_t kExtentBytes = 256 * kKiB;
constexpr int64_t kMaxRecords = UINT32_MAX;

std::span<std::byte> thread_staging(int64_t bytes) {
  thread_local Buffer buffer;
  return {ensure_capacity<std::byte>(buffer, bytes), static_cast<size_t>(bytes)};
}

}  // namespace

DiskTier::DiskTier(std::filesystem::path path, int64_t record_bytes)
    : file_(std::move(path)), record_bytes_(record_bytes), extent_records_(kExtentBytes / record_bytes) {
  file_.expect_scattered_reads();
}

DiskTier::~DiskTier() { unlink(path().c_str()); }

int64_t DiskTier::extent_with_room() {
  if (open_ && extents_[*open_].written < extent_records_) return *open_;
  close_open_extent();
  if (free_.empty()) {
    require<DiskError>((std::ssize(extents_) + 1) * extent_records_ < kMaxRecords, path().native(),
                       " is full: a table holds about 2 billion rows on one rank's disk");
    free_.insert(std::ssize(extents_));
    extents_.emplace_back();
  }
  // Take the lowest free extent, so that the file can get shorter.
  const int64_t extent = free_.extract(free_.begin()).value();
  extents_[extent] = {.serial = ++extents_begun_};
  return open_.emplace(extent);
}

void DiskTier::close_open_extent() {
  if (const std::optional<int64_t> extent = std::exchange(open_, std::nullopt)) free_if_dead(*extent);
}

void DiskTier::free_if_dead(int64_t extent) {
  if (extents_[extent].live == 0 && open_ != extent) free_.insert(extent);
}

void DiskTier::release(uint32_t record) {
  const int64_t extent = record / static_cast<uint32_t>(extent_records_);
  --extents_[extent].live;
  --live_;
  free_if_dead(extent);
}

std::vector<uint32_t> DiskTier::append(int64_t count, FunctionRef<void(int64_t, std::byte*)> fill) {
  std::vector<uint32_t> records;
  records.reserve(count);
  try {
    std::vector<Interval> writes;
    while (std::ssize(records) < count) {
      const int64_t number = extent_with_room();
      Extent& extent = extents_[number];
      const int64_t first = std::ssize(records);
      writes.push_back({first, std::min(count, first + extent_records_ - extent.written)});
      for (int64_t i = 0; i < writes.back().size(); ++i, ++extent.live, ++live_) {
        records.push_back(number * extent_records_ + extent.written++);
      }
    }
    parallel_for(std::ssize(writes), [&](int64_t write) {
      const Interval run = writes[write];
      const std::span<std::byte> bytes = thread_staging(run.size() * record_bytes_);
      for (int64_t i = run.begin; i < run.end; ++i) fill(i, &bytes[(i - run.begin) * record_bytes_]);
      file_.write(records[run.begin] * record_bytes_, bytes);
    });
  } catch (...) {
    for (const uint32_t record : records) {
      --extents_[record / extent_records_].written;
      release(record);
    }
    close_open_extent();
    throw;
  }
  return records;
}

void DiskTier::read(std::span<const uint32_t> records, FunctionRef<void(int64_t, const std::byte*)> take) const {
  for_runs(std::ssize(records), std::min(OutputFile::kMaxScattered, extent_records_), [&](Interval run) {
    std::array<int64_t, OutputFile::kMaxScattered> offsets{};
    for (int64_t i = 0; i < run.size(); ++i) offsets[i] = records[run.begin + i] * record_bytes_;
    const std::span<std::byte> bytes = thread_staging(run.size() * record_bytes_);
    file_.read_scattered(std::span(offsets).first(run.size()), bytes);
    for (int64_t i = 0; i < run.size(); ++i) take(run.begin + i, &bytes[i * record_bytes_]);
  });
}

DiskTier::RecordRange DiskTier::read_extent(int64_t extent) {
  extent_bytes_.resize(extents_[extent].written * record_bytes_);
  file_.read(extent * extent_records_ * record_bytes_, extent_bytes_);
  return {static_cast<uint32_t>(extent * extent_records_), extents_[extent].written, extents_[extent].live,
          extent_bytes_.data()};
}

std::optional<DiskTier::RecordRange> DiskTier::next_to_compact() {
  constexpr int64_t kSpareExtents = 2;
  constexpr int kCandidates = 256;
  const int64_t allowed = 2 * live_ / extent_records_ + kSpareExtents;
  // The margin leaves free extents for the next appends, which would otherwise lengthen the file.
  while (std::ssize(extents_) - std::ssize(free_) > allowed - allowed / 16) {
    std::optional<int64_t> emptiest;
    for (int i = 0; i < kCandidates; ++i) {
      cursor_ = (cursor_ + 1) % std::ssize(extents_);
      const int64_t live = extents_[cursor_].live;
      if (live > 0 && open_ != cursor_ && live < (emptiest ? extents_[*emptiest].live : extent_records_))
        emptiest = cursor_;
    }
    if (emptiest) return read_extent(*emptiest);
  }
  while (std::ssize(extents_) > allowed + kSpareExtents) {
    const int64_t last = std::ssize(extents_) - 1;
    if (open_ == last) close_open_extent();
    if (!free_.contains(last)) return read_extent(last);
    file_.truncate(last * extent_records_ * record_bytes_);
    free_.erase(last);
    extents_.pop_back();
  }
  return std::nullopt;
}

void DiskTier::pick(std::vector<uint32_t> records, FunctionRef<void(const RecordRange&)> visit) const {
  std::ranges::sort(records);
  std::vector<std::byte> bytes(extent_records_ * record_bytes_);
  for (int64_t first = 0; first < std::ssize(records); first += extent_records_) {
    const auto piece = slice(records, {first, std::min(first + extent_records_, std::ssize(records))});
    read(piece,
         [&](int64_t i, const std::byte* record) { std::copy_n(record, record_bytes_, &bytes[i * record_bytes_]); });
    for (int64_t i = 0; i < std::ssize(piece); ++i) visit({piece[i], 1, 1, &bytes[i * record_bytes_]});
  }
}

void DiskTier::scan(int64_t position, FunctionRef<void(const RecordRange&)> visit) {
  for (int64_t extent = 0; extent < std::ssize(extents_); ++extent) {
    if (extents_[extent].live > 0 && extents_[extent].serial >= position) visit(read_extent(extent));
  }
}

}  // namespace plait::tables
