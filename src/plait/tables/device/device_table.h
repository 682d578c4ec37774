#pragma once

#include "plait/ops/checker.h"
#include "plait/tables/device/device_gradients.h"

namespace plait::tables {

class TableImpl;

/// The calls of a table whose lookups and updates run on a device.
///
/// The host's shard still decides which ids have rows, and makes their first values. It hears only of the ids whose
/// rows the device lacks, unless it needs all of them to score them for eviction.
class DeviceTable {
 public:
  DeviceTable(TableImpl& table, KeyCodec codec, NamedDevice where, const DeviceTables& kernels);
  DeviceTable(const DeviceTable&) = delete;
  DeviceTable& operator=(const DeviceTable&) = delete;
  ~DeviceTable();

  DeviceQueue& queue() { return queue_; }
  DeviceTier& tier() { return tier_; }
  /// For a call whose arrays are on the device. `ids` must be among them.
  ops::Checker checker(std::string_view call, const TensorView& ids, const Stream& stream) const;

  /// Forgets all that is on the device, after the shard has been replaced or cleared.
  void reset();
  /// Brings the shard's rows and gradients up to date.
  void flush();
  void zero_grad() { gradients_.clear(); }

  // The methods below must be called within the queue's `run`.

  void lookup(const Lookup& call, const Stream& stream);
  void accumulate(const Gradient& call, const Stream& stream);
  /// The ids are this rank's, on either side.
  void prefetch(const TensorView& ids);
  /// Brings the rows that have gradients to the device.
  void prepare_step();
  void step(const UpdateRule& rule, float scale);
  std::vector<double> squared_gradient_norms();

 private:
  /// What the ranks exchange, for the distinct ids that this one sends and the ids that arrive.
  struct Routed {
    Buffer memory;
    int64_t* ids = nullptr;
    int64_t* counts = nullptr;
    int64_t* times = nullptr;
    uint32_t* places = nullptr;
    RowMatrix<float> own_rows;
    RowMatrix<float> arrived_rows;
  };

  Shard& shard() const;
  void on_host(int64_t rows, FunctionRef<void()> body) const;

  void require_good_offsets(const char* call, const IdBatch& batch, const IdTally& tally) const;

  void read_lookup(const Lookup& call, const Stream& stream);
  /// The two phases of a lookup, as the shard has them. The first returns how many rows the second will add. After the
  /// second, the ids have their slots.
  int64_t prepare_lookup(DeviceIds& ids, Shard::Access access, DeviceTier::Claim claim);
  void finish_lookup(DeviceIds& ids, Shard::Access access);
  void list_incoming(const DeviceIds& ids);
  void list_prefetchable(std::span<const Key> keys, int64_t most);
  void write_output(const Lookup& call);
  void pool(const Lookup& call, RowMatrix<const float> rows, const float* weights);

  bool shard_reads_gradient_ids() const;
  IdTally stage_own(const Gradient& call, const Stream& stream, bool is_routed);
  void commit_gradients(const DeviceIds& ids, const IdTally& tally);

  void lay_out_routed(int64_t own, int64_t arrived, int64_t dim);
  void take_arrivals(std::span<const int64_t> ids, std::span<const int64_t> counts, std::span<const int64_t> times);
  void lookup_on_ranks(const Lookup& call, const Stream& stream);
  void serve_rows(const Lookup& call, bool anyone_asks_found);
  void accumulate_on_ranks(const Gradient& call, const Stream& stream);

  TableImpl& table_;
  DeviceQueue queue_;
  DeviceTier tier_;
  DeviceGradients gradients_;
  DeviceIds own_ids_;
  DeviceIds other_ids_;  // Those that arrive from the ranks, or that have gradients.
  Routed routed_;
  Buffer squares_;
  KeyLocations locations_;
  /// The rows to fetch, and their slots in the host's memory.
  std::vector<Key> incoming_keys_;
  std::vector<uint32_t> incoming_slots_;
};

}  // namespace plait::tables
