#pragma once

#include "plait/tables/device/device_ids.h"
#include "plait/tables/device/device_tier.h"

namespace plait::tables {

/// As `Gradients`, on a device. They are kept by id, so they do not hold their rows there.
class DeviceGradients {
 public:
  DeviceGradients(DeviceQueue& queue, DeviceTier& tier, KeyCodec codec) : queue_(queue), tier_(tier), codec_(codec) {}

  int64_t count() const { return count_; }
  const GradientRows& pending() const { return pending_.rows; }
  /// Of the last `stage`, in the order of its ids' list.
  RowMatrix<const float> staged() const { return staged_.rows.sums; }

  struct Terms {
    RowMatrix<const float> gradients;
    int64_t dim = 0;
    Bags bags;
    TensorView mask;
    float scale = 1;
    /// Whether the sums include the pending ones, and may be committed.
    bool adds = true;
  };
  /// Computes the new sums of some ids, and waits for their report.
  IdTally stage(DeviceIds& ids, const Terms& terms, bool with_list);
  /// Takes the staged sums, but for the ids at the places `dropped` of the list.
  void commit(const DeviceIds& ids, const IdTally& tally, std::span<const uint32_t> dropped);
  void clear() { count_ = 0; }

  /// Whether the pending gradients' slots are those of their rows, and all rows that they have are on the device.
  bool are_located() const { return count_ == 0 || located_in_version_ == tier_.version(); }
  void locate(const uint32_t* slots);

  /// A checkpoint reads and writes the host's gradients. They are on one side at a time.
  void move_to(Gradients& host);
  void take_from(Gradients& host, int64_t dim);

 private:
  struct Held {
    Buffer memory;
    GradientRows rows;
  };

  /// Keeps the first `kept` gradients.
  void reserve(Held& held, int64_t count, int64_t dim, int64_t kept) const;

  DeviceQueue& queue_;
  DeviceTier& tier_;
  KeyCodec codec_;
  Held pending_;
  Held staged_;
  int64_t count_ = 0;
  int64_t located_in_version_ = -1;
  Buffer scratch_;
  uint32_t* earlier_ = nullptr;
  Buffer pinned_;
  bool* dropped_ = nullptr;
};

}  // namespace plait::tables
