#include "plait/tables/sharding/shard.h"

#include "plait/tables/formulas.h"
#include "plait/tables/runs.h"

namespace plait::tables {

Shard::Shard(Store& store, const Options& options, KeyCodec codec)
    : options(options),
      codec(codec),
      rows(store, options.dim, state_width(options), options.default_row, options.evict.has_value()),
      gradients(host_backend(), options.dim) {}

std::optional<Key> Shard::padding_key() const {
  return options.padding_id ? std::optional(codec.of(*options.padding_id)) : std::nullopt;
}

int64_t Shard::prepare_lookup(const KeyStats& key_stats, Access access) {
  rows.locate(key_stats.keys, locations_);
  admitted_.clear();
  recorded_.clear();
  const std::optional<Key> padding = padding_key();
  for (const uint32_t i : locations_.rowless) {
    if (key_stats.keys[i] == padding) {
      locations_.slots[i] = MemoryTier::kPaddingSlot;
    } else if (access != Access::read) {
      recorded_.push_back(i);
      const int64_t count_before = locations_.entries[i] != nullptr ? locations_.entries[i]->place : 0;
      if (access == Access::assign || !options.admit_after ||
          count_before + key_stats.counts[i] >= *options.admit_after)
        admitted_.push_back(i);
    }
  }
  rows.touch(locations_);
  const int64_t misses = std::ssize(locations_.on_disk);
  rows.make_resident(locations_, std::ssize(admitted_));
  events.misses += misses;
  events.hits += std::ssize(key_stats.keys) - misses - std::ssize(locations_.rowless);
  return std::ssize(admitted_);
}

/// A sweep evicts the lowest scores. An assigned row counts as seen once, just now.
int64_t Shard::next_score(const KeyStats& key_stats, Access access, uint32_t position,
                          std::optional<int64_t> before) const {
  const bool training = access == Access::train;
  if (evicts<ByTime>())
    return std::max(before.value_or(INT64_MIN), training ? key_stats.times[position] : progress.latest_time);
  if (evicts<LFU>()) return before.value_or(0) + (training ? key_stats.counts[position] : 1);
  return evicts<LRU>() ? progress.lookups : progress.steps + 1;
}

void Shard::record_lookup(const HostBackend& backend, const KeyStats& key_stats, Access access) {
  const Index& index = rows.index();
  ++progress.lookups;
  if (options.evict || access == Access::assign) rows.mark_changed(locations_);
  if (options.evict) {
    for_runs(std::ssize(key_stats.keys), kKeysPerRun, [&](Interval run) {
      for (int64_t i = run.begin; i < run.end; ++i) {
        if (locations_.entries[i] == nullptr) continue;
        int64_t& score = index.score(key_stats.keys[i], *locations_.entries[i]);
        score = next_score(key_stats, access, i, score);
      }
    });
  }
  rows.insert(locations_, admitted_, recorded_, [&](uint32_t i, Entry& entry) {
    if (entry.kind == EntryKind::counted) entry.place += key_stats.counts[i];  // Below `admit_after`, so it fits.
    if (options.evict && locations_.entries[i] == nullptr)
      index.score(key_stats.keys[i], entry) = next_score(key_stats, access, i, {});
  });
  for_runs(std::ssize(admitted_), rows_per_run(8 * options.dim), [&](Interval run) {
    std::vector<int64_t> ids;
    std::vector<uint32_t> slots;
    for (const uint32_t i : slice(admitted_, run)) {
      ids.push_back(codec.id(key_stats.keys[i]));
      slots.push_back(locations_.slots[i]);
    }
    initialize_rows(backend, options, ids, slots, rows.memory().values(), rows.memory().state());
  });
  events.admissions += std::ssize(admitted_);
  if (access == Access::train) await(key_stats.keys);
}

std::span<const uint32_t> Shard::record_gradients(std::span<const Key> keys) {
  progress.has_gradient = true;
  await(keys);
  if (!options.admit_after) return {};
  // Drop the gradients of keys without rows now. The step would drop them too, but by then the keys may have been
  // admitted.
  rows.locate(keys, locations_);
  return locations_.rowless;
}

std::vector<double> Shard::squared_gradient_norms() {
  std::vector<double> norms = gradients.squared_norms();
  rows.locate(gradients.keys(), locations_);
  for (const uint32_t i : locations_.rowless) norms[i] = 0;
  return norms;
}

void Shard::prepare_step() {
  rows.locate(gradients.keys(), locations_);
  rows.make_resident(locations_, 0);
}

UpdateRule Shard::record_step() {
  ++progress.steps;
  if (std::exchange(progress.has_gradient, false)) ++progress.updates;
  awaiting_.clear();
  awaiting_sorted_ = 0;
  return update_rule(options.optimizer, std::max<int64_t>(progress.updates, 1));
}

void Shard::update_rows(const HostBackend& backend, const UpdateRule& rule, float scale) {
  rows.mark_changed(locations_);
  const MemoryTier& memory = rows.memory();
  for_runs(std::ssize(locations_.slots), rows_per_run(options.dim), [&](Interval run) {
    // Update the rows in ranges that each end at a key with no row.
    for (auto gap = std::ranges::lower_bound(locations_.rowless, run.begin); !run.empty();) {
      const int64_t end = gap != locations_.rowless.end() ? std::min<int64_t>(*gap++, run.end) : run.end;
      UpdateRowsArgs update{memory.values(), memory.state(), options.dim, slice(locations_.slots, {run.begin, end})};
      update.scale = scale;
      update.rule = rule;
      gradients.describe({run.begin, end}, update);
      backend.update_rows(update);
      run.begin = end + 1;
    }
  });
  gradients.clear();
}

void Shard::await(std::span<const Key> keys) {
  constexpr size_t kMaxRepeats = size_t{1} << 20;
  if (!options.evict) return;
  awaiting_.insert(awaiting_.end(), keys.begin(), keys.end());
  if (awaiting_.size() > 2 * awaiting_sorted_ + kMaxRepeats) awaiting();
}

std::span<const Key> Shard::awaiting() {
  std::ranges::sort(awaiting_);
  awaiting_.erase(std::ranges::unique(awaiting_).begin(), awaiting_.end());
  awaiting_sorted_ = awaiting_.size();
  return awaiting_;
}

void Shard::clear() {
  rows.erase_if([](Key, const Entry&, int64_t) { return true; });
  gradients.clear();
}

Stats Shard::stats() const {
  Stats stats = events;
  stats.rows = rows.size();
  stats.rows_in_memory = rows.memory().rows();
  stats.rows_on_disk = stats.rows - stats.rows_in_memory;
  stats.unadmitted = rows.index().size() - stats.rows;
  stats.capacity = rows.index().capacity();
  stats.memory_bytes = rows.memory().slots() * rows.memory().row_bytes();
  stats.disk_bytes = rows.disk_bytes();
  stats.index_bytes = rows.index().bytes() + rows.memory().overhead_bytes();
  stats.prefetched = rows.prefetched();
  return stats;
}

}  // namespace plait::tables
