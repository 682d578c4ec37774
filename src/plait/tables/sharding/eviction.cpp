#include "plait/tables/sharding/eviction.h"

#include "plait/core/threads.h"

namespace plait::tables {
namespace {

/// Orders entries by score, and then by id. The lowest are evicted first.
using EvictionOrder = __uint128_t;

EvictionOrder eviction_order(int64_t score, int64_t id) {
  constexpr uint64_t kSign = uint64_t{1} << 63;
  return EvictionOrder{score ^ kSign} << 64 | (id ^ kSign);
}

struct Bucket {
  void take(const Bucket& other) {
    count += other.count;
    lowest = std::min(lowest, other.lowest);
    highest = std::max(highest, other.highest);
  }

  EvictionOrder lowest = ~EvictionOrder{0};
  EvictionOrder highest = 0;
  int64_t count = 0;
};

/// The entries that a sweep may evict: those with rows, or those with only counts.
struct EvictionCandidates {
  bool spared(Key key) const { return !awaiting.empty() && std::ranges::binary_search(awaiting, key); }

  /// An ordered histogram of all ranks' candidates within `range`.
  std::vector<Bucket> histogram(const Bucket& range) const {
    constexpr int kBits = 10;
    constexpr int kSegmentsPerTask = 32;
    int shift = 0;
    while ((range.highest - range.lowest) >> shift >> kBits != 0) ++shift;
    std::vector<Bucket> own(1 << kBits);
    std::mutex merging;
    parallel_for(Index::kSegments / kSegmentsPerTask, [&](int64_t task) {
      std::vector<Bucket> part(own.size());
      for (int segment = task * kSegmentsPerTask; segment < (task + 1) * kSegmentsPerTask; ++segment) {
        shard.rows.index().for_each(segment, [&](Key key, const Entry& entry, int64_t score) {
          const EvictionOrder order = eviction_order(score, shard.codec.id(key));
          if (order < range.lowest || order > range.highest || entry.has_row() != with_rows || spared(key)) return;
          part[static_cast<size_t>((order - range.lowest) >> shift)].take({order, order, 1});
        });
      }
      const std::scoped_lock lock(merging);
      for (size_t i = 0; i < own.size(); ++i) own[i].take(part[i]);
    });
    const std::vector<Bucket> all = ranks.gather(own);
    std::vector<Bucket> sum(own.size());
    for (size_t i = 0; i < all.size(); ++i) sum[i % sum.size()].take(all[i]);
    return sum;
  }

  /// The highest order that must be evicted to leave `capacity` entries. Each pass narrows the range, so no entries are
  /// sorted or sent.
  std::optional<EvictionOrder> cutoff(int64_t capacity) const {
    const int64_t own = with_rows ? shard.rows.size() : shard.rows.index().size() - shard.rows.size();
    int64_t excess = -capacity;
    for (const int64_t count : ranks.gather(std::vector{own})) excess += count;
    if (excess <= 0) return std::nullopt;
    for (Bucket range{.lowest = 0, .highest = ~EvictionOrder{0}};;) {
      const std::vector<Bucket> buckets = histogram(range);
      auto last = buckets.begin();
      for (; last != buckets.end() && last->count < excess; ++last) excess -= last->count;
      if (last == buckets.end()) return range.highest;  // Too many are spared.
      if (last->count == excess) return last->highest;
      range = *last;
    }
  }

  const Shard& shard;
  const RankGroup& ranks;
  std::span<const Key> awaiting;
  bool with_rows = true;
};

/// The cutoff that evicts the entries last seen at `clock - ttl` or before.
std::optional<EvictionOrder> expired(int64_t clock, int64_t ttl) {
  return clock >= INT64_MIN + ttl ? std::optional(eviction_order(clock - ttl, INT64_MAX)) : std::nullopt;
}

}  // namespace

void sweep(Shard& shard, const RankGroup& ranks, std::vector<Key>* evicted) {
  const EvictionCandidates rows{shard, ranks, shard.awaiting()};
  const EvictionCandidates counts{shard, ranks, rows.awaiting, /*with_rows=*/false};
  const auto cutoff = [&](const EvictionCandidates& candidates) {
    return std::visit(
        [&]<class Policy>(const Policy& policy) {
          if constexpr (requires { policy.capacity; }) {
            return candidates.cutoff(policy.capacity);
          } else {
            return expired(std::is_same_v<Policy, ByTime> ? shard.progress.latest_time : shard.progress.steps,
                           policy.ttl);
          }
        },
        shard.options.evict.value());
  };
  const std::optional<EvictionOrder> last_row = cutoff(rows);
  const std::optional<EvictionOrder> last_count = cutoff(counts);
  if (!last_row && !last_count) return;
  std::mutex listing;
  shard.events.evictions += shard.rows.erase_if([&](Key key, const Entry& entry, int64_t score) {
    if (eviction_order(score, shard.codec.id(key)) > (entry.has_row() ? last_row : last_count) || rows.spared(key))
      return false;
    if (evicted != nullptr && entry.has_row()) {
      const std::scoped_lock lock(listing);
      evicted->push_back(key);
    }
    return true;
  });
}

}  // namespace plait::tables
