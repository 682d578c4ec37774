// The methods of TieredRows that visit all rows, or those that have changed since the last save.

#include "plait/tables/tiers/tiered_rows.h"

namespace plait::tables {

void TieredRows::for_each_entry(bool changed_only, FunctionRef<void(Key, Entry&, int64_t)> visit) {
  if (!changed_only || !changed_.is_complete()) {
    return index_.for_each([&](Key key, Entry& entry, int64_t score) {
      if (entry.changed || !changed_only) visit(key, entry, score);
    });
  }
  const std::span<const Key> keys = changed_.distinct();
  index_.find_each(keys, [&](size_t i, Entry* entry) {
    if (entry != nullptr) visit(keys[i], *entry, score_of(keys[i], *entry));
  });
}

void TieredRows::for_each_row(bool changed_only, FunctionRef<void(const RowView&)> visit) {
  const bool is_listed = changed_only && changed_.is_complete();
  std::vector<uint32_t> records;
  for_each_entry(changed_only, [&](Key key, const Entry& entry, int64_t score) {
    if (entry.kind == EntryKind::in_memory)
      visit({key, score, memory_.values()[entry.place], memory_.state()[entry.place]});
    if (is_listed && entry.kind == EntryKind::on_disk) records.push_back(entry.place);
  });
  if (!disk_) return;

  const auto visit_live = [&](const DiskTier::RecordRange& range) {
    for_each_live(range, [&](Key key, const Entry& entry, const std::byte* row) {
      if (entry.kind == EntryKind::on_disk && (entry.changed || !changed_only))
        visit({key, score_of(key, entry), row, row + value_bytes()});
    });
  };
  // Reading one record costs about as much as scanning this many.
  constexpr int64_t kRecordsPerRead = 16;
  const int64_t since = changed_only ? saved_at_.value_or(0) : 0;
  if (is_listed && std::ssize(records) * kRecordsPerRead < disk_->records_since(since)) {
    disk_->pick(std::move(records), visit_live);
  } else {
    disk_->scan(since, visit_live);
  }
}

void TieredRows::mark_saved() {
  for_each_entry(/*changed_only=*/true, [](Key, Entry& entry, int64_t) {
    entry.changed = false;
    entry.saved = true;
  });
  changed_.restart();
  erased_ = std::vector<Key>();
  saved_at_ = disk_ ? disk_->position() : 0;
}

}  // namespace plait::tables
