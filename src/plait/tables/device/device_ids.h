#pragma once

#include "plait/tables/device/device_queue.h"
#include "plait/tables/sharding/shard.h"

namespace plait::tables {

/// The ids of one call on the device, and what the host learns of the distinct ones that a search lists.
class DeviceIds {
 public:
  DeviceIds(DeviceQueue& queue, KeyCodec codec) : queue_(queue), codec_(codec) {}

  /// Takes the arguments of `given`, and adds working memory.
  void assign(const IdBatch& given, bool counts);
  const IdBatch& batch() const { return batch_; }

  /// Each id's weight in its bag, or null if all are 1. It follows a search.
  const float* weigh(const Bags& bags, const TensorView& mask = {});

  /// Waits for the stream. Without `with_list`, the spans below are empty.
  IdTally read_report(bool with_list);
  std::span<const Key> keys() const { return keys_; }
  std::span<const uint32_t> slots() const { return {report_.slots, keys_.size()}; }
  KeyStats stats() const;

 private:
  DeviceQueue& queue_;
  KeyCodec codec_;
  const uint64_t salt_ = unpredictable_bits();
  Buffer memory_;
  Buffer pinned_;
  IdBatch batch_;
  IdReport report_;
  float* weights_ = nullptr;
  std::vector<Key> keys_;
};

}  // namespace plait::tables
