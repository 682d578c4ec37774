#pragma once

#include "plait/tables/bags.h"
#include "plait/tables/checkpoint/folder_watch.h"
#include "plait/tables/device/device_table.h"
#include "plait/tables/sharding/router.h"
#include "plait/tables/sharding/shard.h"

namespace plait::tables {

/// The implementation of `Table`. A call reduces a rank's ids to their distinct keys, sends those to the ranks that
/// hold them, and applies them to those ranks' shards. Rows come back the same way. On one rank nothing is sent.
class TableImpl {
 public:
  static TableImpl& of(const Table& table);

  explicit TableImpl(const Placement& placement);
  TableImpl(const TableImpl&) = delete;
  TableImpl& operator=(const TableImpl&) = delete;
  ~TableImpl();

  // The methods below need the store's lock.

  /// The first call also opens the device.
  std::unique_ptr<Shard> make_shard(const Options& options);
  /// `rows` is the sum of all ranks' shards' rows.
  void adopt(std::unique_ptr<Shard> shard, int64_t rows);
  /// Finds out whether the ranks' devices can reach each other, so that no lookup fails halfway for that.
  void connect_devices() const;
  Shard& shard() const { return *shard_; }
  int64_t size() const { return is_row_sharded() ? rows_of_all_ranks_ : shard_->rows.size(); }
  /// Whether other ranks hold other rows.
  bool is_row_sharded() const { return ranks.size() > 1 && shard_->options.sharding == Sharding::rows; }

  /// Null for a table on the CPU.
  DeviceTable* device() const { return device_.get(); }
  NamedDevice where() const { return device_ ? device_->queue().where : NamedDevice{host_backend().device}; }
  /// Must precede any reading of all the shard's rows or gradients.
  void flush_device() const;

  /// `details` must be the same on all ranks.
  template <class... Details>
  CallReport agree(const char* call, FunctionRef<void(CallReport&)> attempt, const Details&... details) const {
    return ranks.agree([&] { return concat(call, " of table \"", shard_->options.name, '"', details...); }, attempt);
  }

  void lookup(const HostBackend& backend, const Lookup& call, const Stream& stream);
  void prefetch(const TensorView& ids, const Stream& stream);
  void accumulate(const HostBackend& backend, const Gradient& call, const Stream& stream);
  void step(const HostBackend& backend, float scale);
  double squared_gradient_norm();
  int64_t sweep();
  void assign(const HostBackend& backend, const TensorView& ids, const TensorView& rows, const Stream& stream);
  void clear();

  // The parts of those calls that a device shares.

  /// The ids of all ranks' lookups that this rank holds, with repeats.
  struct Arrivals {
    std::span<const int64_t> ids;
    std::vector<int64_t> counts;
    std::vector<int64_t> times;
    int64_t latest_time = INT64_MIN;
    bool anyone_asks_found = false;
  };
  bool routes_lookup(bool train) const { return router_ && (train || is_row_sharded()); }
  /// `read_call` checks the call, and returns its distinct keys.
  Arrivals route_lookup(const Lookup& call, FunctionRef<KeyStats()> read_call);
  /// `prepare` returns how many rows the lookup will add.
  void agree_on_lookup(FunctionRef<int64_t()> prepare);
  Router& router() { return router_.value(); }
  void plan(std::span<const Key> distinct, CallReport& report);
  void require_finite(bool gradients_are_finite) const;

  const std::shared_ptr<Store> store;
  const RankGroup ranks;
  /// The checksum of the save that the table last made or was wholly loaded from.
  std::optional<uint64_t> last_save;
  /// Of the folder of the table's last save. Only rank 0 keeps it.
  FolderWatch folder_watch;

 private:
  /// Sums the counts and takes the latest time for each distinct key. With no `counts`, each occurrence counts as one.
  KeyStats collect_stats(DistinctKeys& distinct, bool train, std::span<const int64_t> counts,
                         std::span<const int64_t> times);
  DistinctKeys& deduplicate(std::span<const int64_t> ids, bool again) { return distinct_cache_.of(ids, codec_, again); }
  /// For tensors that may be on the host or on the table's device.
  ops::Checker checker_of_either_side(std::string_view call, std::initializer_list<TensorView> tensors,
                                      const Stream& stream) const;
  void serve_lookup(const HostBackend& backend, const Lookup& call, const DistinctKeys& own,
                    const DistinctKeys& arrived, bool anyone_asks_found);
  void write_lookup_output(const HostBackend& backend, const Lookup& call, const DistinctKeys& distinct,
                           std::span<const uint32_t> slots);
  void count_rows(const char* call);

  std::optional<int> rank_;
  KeyCodec codec_;
  std::unique_ptr<Shard> shard_;
  std::string device_name_;
  std::unique_ptr<DeviceTable> device_;
  int64_t rows_of_all_ranks_ = 0;
  std::optional<Router> router_;
  DistinctKeysCache distinct_cache_;
  BagPooler pooler_;
  GradientTerms terms_;
  std::vector<int64_t> counts_;
  std::vector<int64_t> times_;
  std::vector<int64_t> copied_times_;
  Buffer own_rows_;
};

}  // namespace plait::tables
