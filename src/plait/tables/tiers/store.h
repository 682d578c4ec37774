#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "plait/core/folder.h"
#include "plait/tables/index/keys.h"
#include "plait/tables/tables.h"

namespace plait::tables {

class DeviceTier;
class TieredRows;

/// What the tables of one Storage share: a budget, a folder, a thread that prefetches, and one lock, since any table's
/// call may demote another's rows.
class Store {
 public:
  /// Holds the store's mutex for one call. Waiting calls take priority over prefetching.
  class Lock {
   public:
    /// A destructor may run in the middle of this thread's own call, as when Python collects garbage.
    enum class Purpose : uint8_t { call, cleanup };

    explicit Lock(Store& store, Purpose purpose = Purpose::call);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    Store& store_;
    bool nested_;
  };

  explicit Store(StorageOptions options);
  ~Store();

  const Process process;

  // The methods below need the lock.

  /// Takes this rank's part of the disk folder. A table with no communicator has no rank.
  void claim(std::optional<int> rank);
  bool has_disk() const { return options_.disk.has_value(); }
  std::filesystem::path new_file();

  void attach(TieredRows& table);
  void detach(const TieredRows& table);

  /// The most rows of this size that the budget holds.
  int64_t most_rows(int64_t row_bytes) const;
  /// Throws unless there can be room for the `in_use` rows that a call needs, of which `missing` have no slot yet.
  void require_room(const TieredRows& requester, int64_t in_use, int64_t missing) const;
  /// How many more slots `requester` may have: at least `needed`, and up to `wanted` if other tables have colder rows.
  int64_t grant(const TieredRows& requester, int64_t needed, int64_t wanted);

  std::optional<int64_t> device_budget() const { return options_.device_memory; }
  /// Those that share that budget.
  std::vector<DeviceTier*> device_tiers;

  /// `tag` identifies the task, for `cancel_prefetch`.
  void prefetch(TieredRows& rows, const void* tag, std::span<const Key> keys);
  void cancel_prefetch(const void* tag);

 private:
  struct PrefetchTask {
    TieredRows* rows;
    const void* tag;
    std::vector<Key> keys;
  };

  int64_t unclaimed_bytes() const;
  void serve();

  StorageOptions options_;
  std::optional<int> rank_;
  std::optional<Folder> folder_;
  int64_t files_made_ = 0;
  std::vector<TieredRows*> tables_;

  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
  std::atomic<int> callers_waiting_ = 0;
  std::condition_variable changed_;
  std::deque<PrefetchTask> tasks_;
  bool closing_ = false;
  std::thread prefetcher_;
};

}  // namespace plait::tables
