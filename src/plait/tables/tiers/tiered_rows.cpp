#include "plait/tables/tiers/tiered_rows.h"

#include "plait/tables/runs.h"

namespace plait::tables {

TieredRows::TieredRows(Store& store, int64_t dim, int64_t state_width, std::span<const float> default_row,
                       bool has_scores)
    : store_(store), index_(has_scores), memory_(dim, state_width, default_row) {
  if (store.has_disk()) disk_.emplace(store.new_file(), record_bytes());
  store.attach(*this);
}

TieredRows::~TieredRows() {
  disk_.reset();
  store_.detach(*this);
}

void TieredRows::locate(std::span<const Key> keys, KeyLocations& locations) const {
  if (locations.version == version_ && std::ranges::equal(keys, locations.keys)) return;
  locations.version = -1;
  locations.keys.assign(keys.begin(), keys.end());
  locations.entries.resize(keys.size());
  locations.slots.resize(keys.size());
  std::atomic<bool> all_in_memory = true;
  for_runs(std::ssize(keys), kKeysPerRun, [&](Interval run) {
    Entry** entries = &locations.entries[run.begin];
    uint32_t* slots = &locations.slots[run.begin];
    bool all = true;
    index_.find_each(slice(keys, run), [&](size_t i, Entry* entry) {
      const EntryKind kind = entry != nullptr ? entry->kind : EntryKind::none;
      entries[i] = entry;
      slots[i] = kind == EntryKind::in_memory ? entry->place
                 : kind == EntryKind::on_disk ? KeyLocations::kOnDisk
                                              : MemoryTier::kDefaultSlot;
      all &= kind == EntryKind::in_memory;
    });
    if (!all) all_in_memory = false;
  });
  const auto list = [&](std::vector<uint32_t>& positions, uint32_t slot) {
    positions.resize(all_in_memory ? 0 : keys.size());
    size_t count = 0;
    for (uint32_t i = 0; i < positions.size(); ++i) {
      positions[count] = i;
      count += locations.slots[i] == slot ? 1 : 0;
    }
    positions.resize(count);
  };
  list(locations.on_disk, KeyLocations::kOnDisk);
  list(locations.rowless, MemoryTier::kDefaultSlot);
  locations.version = version_;
}

void TieredRows::touch(const KeyLocations& locations) const {
  if (!disk_) return;
  for (const uint32_t slot : locations.slots) memory_.touch(KeyLocations::or_default(slot));
}

void TieredRows::mark_changed(const KeyLocations& locations) {
  if (disk_) {
    for (const uint32_t slot : locations.slots) {
      if (MemoryTier::holds_row(slot)) forget_copy(slot);
    }
  }
  if (!saved_at_) return;  // Before the first save, all entries count as changed.
  const int64_t entries = index_.size();
  for_runs(std::ssize(locations.entries), kKeysPerRun, [&](Interval run) {
    std::vector<Key> first_changes;
    for (int64_t i = run.begin; i < run.end; ++i) {
      Entry* entry = locations.entries[i];
      if (entry == nullptr || !entry->has_row() || entry->changed) continue;
      first_changes.push_back(locations.keys[i]);
      entry->changed = true;
    }
    changed_.add(first_changes, entries);
  });
}

void TieredRows::insert(KeyLocations& locations, std::span<const uint32_t> admitted, std::span<const uint32_t> recorded,
                        FunctionRef<void(uint32_t, Entry&)> finish_entry) {
  if (recorded.empty()) return;
  ++version_;
  for (const uint32_t i : admitted) locations.slots[i] = memory_.occupy(locations.keys[i]);
  // Each task inserts into different segments of the index.
  const int64_t tasks = std::min<int64_t>(ceil_div(std::ssize(recorded), kKeysPerRun / 8), thread_count());
  const int64_t entries = index_.size();
  parallel_for(tasks, [&](int64_t task) {
    std::vector<uint32_t> positions;
    std::vector<Key> keys;
    for (const uint32_t i : recorded) {
      if (Index::segment_of(locations.keys[i]) * tasks / Index::kSegments != task) continue;
      positions.push_back(i);
      keys.push_back(locations.keys[i]);
    }
    std::vector<Key> first_changes;
    index_.find_each(keys, [&](size_t i, Entry* found) {
      if (saved_at_ && (found == nullptr || !found->changed)) first_changes.push_back(keys[i]);
      Entry& entry = found != nullptr ? *found : index_.insert(keys[i], EntryKind::counted, 0);
      entry.changed = true;
      if (const uint32_t slot = locations.slots[positions[i]]; MemoryTier::holds_row(slot)) {
        entry.kind = EntryKind::in_memory;
        entry.place = slot;
      }
      finish_entry(positions[i], entry);
    });
    changed_.add(first_changes, entries);
  });
}

int64_t TieredRows::erase_if(FunctionRef<bool(Key, const Entry&, int64_t)> should_erase) {
  const int64_t before = size();
  ++version_;
  std::mutex tiers;
  parallel_for(Index::kSegments, [&](int64_t segment) {
    std::vector<std::pair<Key, Entry*>> gone;
    index_.for_each(segment, [&](Key key, Entry& entry, int64_t score) {
      if (should_erase(key, entry, score)) gone.emplace_back(key, &entry);
    });
    if (gone.empty()) return;
    {
      const std::scoped_lock lock(tiers);
      for (const auto& [key, entry] : gone) {
        if (entry->saved) erased_.push_back(key);
        if (entry->kind == EntryKind::in_memory) {
          forget_copy(entry->place);
          memory_.vacate(entry->place);
        } else if (entry->kind == EntryKind::on_disk) {
          disk_->release(entry->place);
          --rows_on_disk_;
        }
        entry->kind = EntryKind::none;
      }
    }
    index_.close_gaps(segment);
  });
  // A few vacant slots stay, for the rows that will follow.
  if (memory_.rows() < memory_.slots() - memory_.slots() / 8) trim();
  try {
    compact();
  } catch (const DiskError&) {  // NOLINT(bugprone-empty-catch): the erasure stands, and the next demotion tries again.
  }
  return before - size();
}

}  // namespace plait::tables
