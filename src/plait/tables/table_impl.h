#pragma once

#include "plait/tables/bags.h"
#include "plait/tables/checkpoint/folder_watch.h"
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

  std::unique_ptr<Shard> make_shard(const Options& options) const;
  /// `rows` is the sum of all ranks' shards' rows.
  void adopt(std::unique_ptr<Shard> shard, int64_t rows);
  Shard& shard() const { return *shard_; }
  int64_t size() const { return is_row_sharded() ? rows_of_all_ranks_ : shard_->rows.size(); }
  /// Whether other ranks hold other rows.
  bool is_row_sharded() const { return ranks.size() > 1 && shard_->options.sharding == Sharding::rows; }

  /// `details` must be the same on all ranks.
  template <class... Details>
  CallReport agree(const char* call, FunctionRef<void(CallReport&)> attempt, const Details&... details) const {
    return ranks.agree([&] { return concat(call, " of table \"", shard_->options.name, '"', details...); }, attempt);
  }

  void lookup(const HostBackend& backend, const Lookup& call);
  void prefetch(const TensorView& ids);
  void accumulate(const HostBackend& backend, const Gradient& call);
  void step(const HostBackend& backend, float scale);
  double squared_gradient_norm();
  int64_t sweep();
  void assign(const HostBackend& backend, const TensorView& ids, const TensorView& rows);
  void clear();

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
  Router& router() { return router_.value(); }
  void plan(const DistinctKeys& distinct, CallReport& report);
  void serve_lookup(const HostBackend& backend, const Lookup& call, const DistinctKeys& own,
                    const DistinctKeys& arrived, bool anyone_asks_found);
  void write_lookup_output(const HostBackend& backend, const Lookup& call, const DistinctKeys& distinct,
                           std::span<const uint32_t> slots);
  void count_rows(const char* call);

  std::optional<int> rank_;
  KeyCodec codec_;
  std::unique_ptr<Shard> shard_;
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
