#include "plait/tables/index/distinct_keys.h"

#include <array>
#include <bit>
#include <numeric>

#include "plait/tables/runs.h"

namespace plait::tables {
namespace {

constexpr int kMaxPartitionBits = 8;
constexpr int64_t kIdsPerPartition = 2048;
constexpr int64_t kIdsPerWorker = 8192;
constexpr uint32_t kPrefetchDistance = 8;

/// Numbers the keys from 0 in the order that they first occur, and moves the distinct ones to the front.
uint32_t number_keys(std::span<Key> keys, uint32_t* numbers) {
  constexpr uint32_t kUnused = UINT32_MAX;
  thread_local std::vector<uint32_t> cells;
  // The table is so sparse that keys seldom collide, so the loop's only branch is well predicted.
  cells.assign(std::bit_ceil(keys.size() * (keys.size() <= 4 * kIdsPerPartition ? 4 : 2)), kUnused);
  uint32_t* table = cells.data();
  const size_t mask = cells.size() - 1;
  uint32_t count = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    const Key key = keys[count] = keys[i];  // A new key then finds itself at `count`.
    size_t cell = key & mask;
    while (keys[std::min(table[cell], count)] != key) cell = (cell + 1) & mask;
    numbers[i] = table[cell] = std::min(table[cell], count);
    count += numbers[i] == count ? 1 : 0;
  }
  return count;
}

}  // namespace

void DistinctKeys::assign(std::span<const int64_t> ids, const KeyCodec& codec) {
  ids_.resize(ids.size());
  scattered_to_.resize(ids.size());
  scattered_.resize(ids.size());
  scattered_from_.resize(ids.size());
  numbers_.resize(ids.size());
  partition_bits_ = std::min<int>(std::bit_width(ids.size() / kIdsPerPartition), kMaxPartitionBits);
  grouped_ = false;
  scatter(ids, codec);
  deduplicate();
}

void DistinctKeys::scatter(std::span<const int64_t> ids, const KeyCodec codec) {
  const int64_t partitions = 1 << partition_bits_;
  const int64_t workers = std::clamp<int64_t>(std::ssize(ids) / kIdsPerWorker, 1, thread_count());
  const auto partition_of = [shift = kMaxPartitionBits - partition_bits_](Key key) {
    return key >> (64 - kMaxPartitionBits) >> shift;
  };
  std::vector<std::array<uint32_t, 1 << kMaxPartitionBits>> places(workers);
  parallel_for(workers, [&](int64_t worker) {
    const Interval run = share(std::ssize(ids), workers, worker);
    std::ranges::copy(slice(ids, run), ids_.begin() + run.begin);
    auto counts = places[worker];
    for (const int64_t id : slice(ids_, run)) ++counts[partition_of(codec.of(id))];
    places[worker] = counts;
  });
  partition_starts_.resize(partitions + 1);
  uint32_t next = 0;
  for (int64_t partition = 0; partition < partitions; partition_starts_[++partition] = next) {
    for (auto& place : places) next += std::exchange(place[partition], next);
  }
  parallel_for(workers, [&](int64_t worker) {
    const Interval run = share(std::ssize(ids), workers, worker);
    auto next_place = places[worker];
    const KeyCodec own_codec = codec;
    const uint32_t last = ids.size() - 1;
    for (int64_t i = run.begin; i < run.end; ++i) {
      const Key key = own_codec.of(ids_[i]);
      const uint32_t place = scattered_to_[i] = next_place[partition_of(key)]++;
      // There are more partitions than the CPU's prefetcher can follow.
      __builtin_prefetch(&scattered_[std::min(place + kPrefetchDistance, last)], 1);
      __builtin_prefetch(&scattered_from_[std::min(place + 2 * kPrefetchDistance, last)], 1);
      scattered_[place] = key;
      scattered_from_[place] = i;
    }
  });
}

void DistinctKeys::deduplicate() {
  const int64_t partitions = 1 << partition_bits_;
  first_numbers_.assign(partitions + 1, 0);
  parallel_for(partitions, [&](int64_t p) {
    first_numbers_[p + 1] = number_keys(slice(scattered_, partition(p)), numbers_.data() + partition(p).begin);
  });
  std::partial_sum(first_numbers_.begin(), first_numbers_.end(), first_numbers_.begin());
  distinct_.resize(first_numbers_.back());
  parallel_for(partitions, [&](int64_t p) {
    const uint32_t first = first_numbers_[p];
    std::copy_n(scattered_.begin() + partition(p).begin, first_numbers_[p + 1] - first, distinct_.begin() + first);
    for (uint32_t& number : slice(numbers_, partition(p))) number += first;
  });
}

const DistinctKeys::Groups& DistinctKeys::groups() {
  if (grouped_) return groups_;
  groups_.starts.resize(distinct_.size() + 1);
  groups_.positions.resize(ids_.size());
  uint32_t* starts = groups_.starts.data();
  uint32_t* positions = groups_.positions.data();
  // A counting sort of each partition, from the back, which turns each key's end offset into its start offset.
  parallel_for(1 << partition_bits_, [&](int64_t p) {
    const Interval places = partition(p);
    const std::span<uint32_t> ends(starts + first_numbers_[p], starts + first_numbers_[p + 1]);
    std::ranges::fill(ends, 0);
    // Writing in order brings these lines into the cache far sooner than the scattered writes below would.
    std::ranges::fill(slice(groups_.positions, places), 0);
    for (const uint32_t number : slice(numbers_, places)) ++starts[number];
    std::inclusive_scan(ends.begin(), ends.end(), ends.begin(), std::plus(), static_cast<uint32_t>(places.begin));
    for (int64_t place = places.end - 1; place >= places.begin; --place)
      positions[--starts[numbers_[place]]] = scattered_from_[place];
  });
  groups_.starts.back() = ids_.size();
  grouped_ = true;
  return groups_;
}

DistinctKeys& DistinctKeysCache::of(std::span<const int64_t> ids, const KeyCodec& codec, bool again) {
  constexpr size_t kMaxRecent = 8;
  auto found =
      std::ranges::find_if(recent_, [&](const Recent& each) { return std::ranges::equal(each.distinct->ids(), ids); });
  Recent chosen;
  const bool known = found != recent_.end();
  // The latest entry may still be in use, so it is never replaced.
  if (!known && !recent_.empty()) {
    found = std::ranges::find(recent_.begin(), recent_.end() - 1, false, &Recent::wanted_again);
    if (found == recent_.end() - 1) found = recent_.size() < kMaxRecent ? recent_.end() : recent_.begin();
  }
  if (found != recent_.end()) {
    chosen = std::move(*found);
    recent_.erase(found);
  } else {
    chosen.distinct = std::make_unique<DistinctKeys>();
  }
  if (!known) chosen.distinct->assign(ids, codec);
  chosen.wanted_again = again;
  return *recent_.emplace_back(std::move(chosen)).distinct;
}

}  // namespace plait::tables
