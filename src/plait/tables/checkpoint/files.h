#pragma once

// A checkpoint's safetensors files: a shard's, and that of the extra tensors. Each has an entry in the save's record.

#include "plait/core/json.h"
#include "plait/tables/sharding/shard.h"

namespace plait::tables {

/// Which ids a rank writes or reads.
struct Ownership {
  bool has(int64_t id) const { return ranks == 1 || owner_of(id, ranks) == rank; }
  /// Ranks own ranges of hashes, so a reader needs the files of only a few writers.
  bool overlaps(const Ownership& other) const {
    return int64_t{rank} * other.ranks < int64_t{other.rank + 1} * ranks &&
           int64_t{other.rank} * ranks < int64_t{rank + 1} * other.ranks;
  }

  int rank = 0;
  int ranks = 1;
};

JsonObject write_shard(const std::filesystem::path& path, Shard& shard, Ownership owner, bool changed_only);

/// Fills an empty shard from the files of a chain of saves, the latest first, so that each id is read once.
class ShardReader {
 public:
  ShardReader(Shard& shard, const Store& store, Ownership owner, bool rows_only)
      : shard_(shard), store_(store), owner_(owner), rows_only_(rows_only) {}

  /// `table` is the table's entry in one save's record.
  void read_save(const std::filesystem::path& folder, const Json& table, bool is_latest);

 private:
  class Columns;

  void read_entries(const Columns& file, bool with_rows);
  void read_gradients(const Columns& file);
  /// Visits the keys of the ids in column `name` that this rank owns.
  void for_each_key(const Columns& file, const char* name, FunctionRef<void(Key)> visit) const;

  Shard& shard_;
  const Store& store_;
  Ownership owner_;
  bool rows_only_;
  Index erased_later_;
  KeyLocations locations_;
};

JsonObject write_dense(const std::filesystem::path& path, const std::map<std::string, Dense>& tensors);
std::map<std::string, Dense> read_dense(const std::filesystem::path& folder, const Json& entry);

}  // namespace plait::tables
