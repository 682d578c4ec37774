#pragma once

#include <optional>

#include "plait/tables/index/changed_keys.h"
#include "plait/tables/index/index.h"
#include "plait/tables/tiers/disk_tier.h"
#include "plait/tables/tiers/memory_tier.h"
#include "plait/tables/tiers/store.h"

namespace plait::tables {

/// Where some distinct keys are.
struct KeyLocations {
  static constexpr uint32_t kOnDisk = UINT32_MAX;
  /// Maps kOnDisk to the default slot, which is harmless in loops over all slots.
  static uint32_t or_default(uint32_t slot) { return slot == kOnDisk ? MemoryTier::kDefaultSlot : slot; }

  std::vector<Key> keys;
  /// The version of the TieredRows for which these locations are valid.
  int64_t version = -1;
  std::vector<Entry*> entries;
  /// A key with no row has the default slot.
  std::vector<uint32_t> slots;
  // Positions among the keys, ascending:
  std::vector<uint32_t> on_disk;
  std::vector<uint32_t> rowless;
};

/// A row, wherever it is.
struct RowView {
  Key key;
  int64_t score;
  const void* values;
  const void* state;
};

/// One rank's entries of a table, and their rows in the tiers. Moving a row between tiers changes nothing that a caller
/// can see, so a failed move needs no undoing. Every method needs the store's lock.
class TieredRows {
 public:
  TieredRows(Store& store, int64_t dim, int64_t state_width, std::span<const float> default_row, bool has_scores);
  TieredRows(const TieredRows&) = delete;
  TieredRows& operator=(const TieredRows&) = delete;
  ~TieredRows();

  const Index& index() const { return index_; }
  const MemoryTier& memory() const { return memory_; }
  int64_t size() const { return memory_.rows() + rows_on_disk_; }
  int64_t disk_bytes() const { return disk_ ? disk_->bytes() : 0; }
  int64_t prefetched() const { return prefetched_; }

  /// Skips the search if `locations` is still valid for these keys, as in a step that follows its lookup.
  void locate(std::span<const Key> keys, KeyLocations& locations) const;
  /// Brings the rows of `locations` into memory, and leaves slots for `extra` more.
  void make_resident(KeyLocations& locations, int64_t extra);
  void reserve(int64_t count) {
    KeyLocations none;
    make_resident(none, count);
  }
  /// Records a use of each row of `locations` that is in memory, which delays its demotion.
  void touch(const KeyLocations& locations) const;
  void prefetch(std::span<const Key> keys);

  /// Must precede any change to these rows or their scores. The rows must be in memory.
  void mark_changed(const KeyLocations& locations);
  /// Gives slots to the rowless keys at the positions `admitted`, and index entries to the keys at `recorded`, which
  /// includes `admitted`. Then calls `finish_entry(position, entry)` on several threads. Afterwards `locations.entries`
  /// are stale.
  void insert(KeyLocations& locations, std::span<const uint32_t> admitted, std::span<const uint32_t> recorded,
              FunctionRef<void(uint32_t, Entry&)> finish_entry);
  /// Erases the entries that `should_erase(key, entry, score)` picks, on several threads. Returns how many had rows.
  int64_t erase_if(FunctionRef<bool(Key, const Entry&, int64_t)> should_erase);

  /// Calls `visit(key, entry, score or 0)`. Visiting only the changed entries takes time in proportion to the changes.
  void for_each_entry(bool changed_only, FunctionRef<void(Key, Entry&, int64_t)> visit);
  /// Reads the disk in order, and leaves the tiers as they are.
  void for_each_row(bool changed_only, FunctionRef<void(const RowView&)> visit);
  /// Of the keys that the last save has, those erased since.
  std::span<const Key> erased() const { return erased_; }
  void mark_saved();

  // For the store:
  double& clock() { return memory_.turns; }
  double clock() const { return memory_.turns; }
  /// Returns the vacant slots to the store's budget.
  void trim();
  /// Demotes up to `count` rows, as one turn of the clock finds them, and returns their slots to the budget.
  void release_slots(int64_t count);

 private:
  int64_t value_bytes() const { return memory_.values().stride * int64_t{sizeof(float)}; }
  int64_t record_bytes() const { return int64_t{sizeof(Key)} + memory_.row_bytes(); }
  int64_t score_of(Key key, const Entry& entry) const { return index_.has_scores() ? index_.score(key, entry) : 0; }

  void make_room(const KeyLocations& locations, int64_t count);
  void promote(KeyLocations& locations);
  void demote(std::span<const uint32_t> slots);
  void for_entries_of(std::span<const uint32_t> slots, FunctionRef<void(uint32_t, Entry&)> visit) const;
  void forget_copy(uint32_t slot);
  /// Calls `visit(key, entry, bytes after the key)` for each record that an entry or a slot points to.
  void for_each_live(const DiskTier::RecordRange& range, FunctionRef<void(Key, Entry&, const std::byte*)> visit) const;
  void compact();

  Store& store_;
  Index index_;
  MemoryTier memory_;
  std::optional<DiskTier> disk_;
  int64_t version_ = 0;  // Grows when any entry changes its kind or place.
  int64_t rows_on_disk_ = 0;
  int64_t prefetched_ = 0;
  ChangedKeys changed_;
  std::vector<Key> erased_;
  /// Where the log was at the last save. Every changed row on disk lies after that.
  std::optional<int64_t> saved_at_;
};

}  // namespace plait::tables
