#pragma once

#include "plait/backend/backend.h"
#include "plait/tables/gradients.h"
#include "plait/tables/tiers/tiered_rows.h"

namespace plait::tables {

/// How far training has come. It is the same on all ranks.
struct Progress {
  int64_t steps = 0;
  /// The steps that had a gradient: Adam's t.
  int64_t updates = 0;
  /// The lookups made for training.
  int64_t lookups = 0;
  int64_t latest_time = INT64_MIN;
  bool has_gradient = false;
};

/// How often and how recently one call saw some distinct keys, over all ranks.
struct KeyStats {
  int64_t latest_time() const { return times.empty() ? INT64_MIN : std::ranges::max(times); }

  std::span<const Key> keys;
  std::span<const int64_t> counts;  // Empty unless the table counts ids.
  std::span<const int64_t> times;   // Empty unless the table evicts by time.
};

/// One rank's part of a table. Each change has two phases, so that ranks can agree in between. A `prepare_` method does
/// all that may fail, and changes nothing visible. The method after it does the rest.
class Shard {
 public:
  Shard(Store& store, const Options& options, KeyCodec codec);

  template <class Policy>
  bool evicts() const {
    return options.evict && std::holds_alternative<Policy>(*options.evict);
  }
  bool counts() const { return options.admit_after || evicts<LFU>(); }

  enum class Access : uint8_t { read, train, assign };
  /// Returns how many rows the lookup will add.
  int64_t prepare_lookup(const KeyStats& key_stats, Access access);
  void record_lookup(const HostBackend& backend, const KeyStats& key_stats, Access access);
  /// The memory tier's slot for each key of the lookup.
  std::span<const uint32_t> slots() const { return locations_.slots; }

  /// Returns the positions of the keys whose gradients must be dropped.
  std::span<const uint32_t> record_gradients(std::span<const Key> keys);
  /// Of each pending gradient. One whose key has no row counts as zero, since the step will drop it.
  std::vector<double> squared_gradient_norms();

  void prepare_step();
  /// Counts a step, and returns its rule.
  UpdateRule record_step();
  void update_rows(const HostBackend& backend, const UpdateRule& rule, float scale);

  /// The keys that training has looked up or given a gradient since the last step, ascending. Eviction spares them.
  std::span<const Key> awaiting();
  void await(std::span<const Key> keys);

  void clear();
  Stats stats() const;

  Options options;
  const KeyCodec codec;
  Progress progress;
  TieredRows rows;
  Gradients gradients;
  /// Only the event counters of this struct are maintained.
  Stats events;

 private:
  std::optional<Key> padding_key() const;
  int64_t next_score(const KeyStats& key_stats, Access access, uint32_t position, std::optional<int64_t> before) const;

  KeyLocations locations_;
  std::vector<uint32_t> admitted_;
  std::vector<uint32_t> recorded_;
  std::vector<Key> awaiting_;
  size_t awaiting_sorted_ = 0;
};

}  // namespace plait::tables
