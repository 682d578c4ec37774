#pragma once

#include "plait/tables/device/device_queue.h"
#include "plait/tables/tiers/tiered_rows.h"

namespace plait::tables {

/// A cache, on a device, of some of the rows of the host's tiers. The host keeps a place for every row, but its copy is
/// out of date from the row's first update on the device until the row is written back. Moving a row changes nothing
/// that a caller can see. Every method needs the store's lock.
class DeviceTier {
 public:
  DeviceTier(Store& store, DeviceQueue& queue, KeyCodec codec);
  DeviceTier(const DeviceTier&) = delete;
  DeviceTier& operator=(const DeviceTier&) = delete;
  ~DeviceTier();

  /// Drops all rows, without writing them back.
  void reset(TieredRows& below);
  /// Writes back the rows that have changed, which stay on the device.
  void flush();
  /// Drops these rows, without writing them back. It allocates nothing.
  void forget(std::span<const Key> keys);

  DeviceStats stats() const;
  /// Grows when any row comes or goes.
  int64_t version() const { return version_; }
  /// The most rows that the budget holds.
  int64_t most_rows() const;

  // The methods below must be called within the queue's `run`.

  const ResidentRows& rows();
  /// Must follow an update.
  void mark_changed() { has_changes_ = true; }

  /// What a search does for the rows that it finds: nothing; keep them until the next such search; or also count a use.
  enum class Claim : uint8_t { none, keep, use };
  void find(const IdBatch& batch, IdSearch::Listing listing, Claim claim);

  /// Gives the host the rows that have left the device. It must precede any reading or making of the host's rows.
  void settle();
  /// Does all that may fail of a `fetch` of `incoming` rows, beside those that the last search has `claimed`. Returns
  /// false if it has had to move rows, so that the search and the host's slots are out of date.
  bool make_room(int64_t claimed, int64_t incoming);
  /// Copies rows from these slots of the host's memory. Unless they are fetched `ahead`, later kernels wait for them.
  void fetch(std::span<const Key> keys, std::span<const uint32_t> host_slots, bool ahead);

 private:
  /// The same layout on both sides.
  struct Parcel {
    Buffer memory;
    Buffer pinned_memory;
    RowParcel on_device;
    RowParcel pinned;
    int64_t bytes = 0;
  };

  int64_t capacity() const { return std::max<int64_t>(rows_.end - ResidentRows::kFirstSlot, 0); }
  int64_t row_bytes() const { return below_->memory().row_bytes(); }
  int64_t bytes() const { return capacity() > 0 ? capacity() * row_bytes() : 0; }
  int64_t record_floats() const { return row_bytes() / int64_t{sizeof(float)}; }

  bool claim_budget(int64_t needed, int64_t incoming);
  void grow(int64_t capacity);
  void release();
  void reindex();

  void lay_out(Parcel& parcel, int64_t count) const;
  /// Packs them as the departures, if any row may have changed.
  void vacate_coldest(int64_t count);
  void send_departures();
  void write_back(Interval records);

  Store& store_;
  DeviceQueue& queue_;
  KeyCodec codec_;
  TieredRows* below_ = nullptr;

  Buffer memory_;
  ResidentRows rows_;
  int64_t vacant_ = 0;
  int64_t cells_used_ = 0;
  int64_t hand_ = 0;  // Where the next search for cold rows starts, among the rows' slots.
  int64_t* forgotten_ids_ = nullptr;
  uint32_t* forgotten_slots_ = nullptr;
  bool has_changes_ = false;
  int64_t version_ = 0;
  uint64_t time_ = 0;
  uint64_t arriving_stamp_ = 0;
  int64_t claimed_ = 0;

  Parcel arrivals_;
  Parcel departures_;
  int64_t unsettled_ = 0;  // The first so many departures are yet to be written back.
  KeyLocations locations_;
  int64_t fetched_ = 0;
  int64_t prefetched_ = 0;
};

}  // namespace plait::tables
