#pragma once

#include <algorithm>
#include <mutex>
#include <span>
#include <vector>

#include "plait/tables/index/keys.h"

namespace plait::tables {

/// Lists the keys whose entries have changed since the last save, so that an increment need not scan the index.
///
/// The list is given up once it holds an eighth of the entries. That bounds its memory, and by then a scan costs less
/// than writing the changed rows.
class ChangedKeys {
 public:
  /// Not before the first save, nor once the list has been given up.
  bool is_complete() const { return is_complete_; }

  /// Any thread may call it. `entries` is the size of the index.
  void add(std::span<const Key> keys, int64_t entries) {
    const std::scoped_lock lock(mutex_);
    if (std::ssize(keys_) + std::ssize(keys) > entries / 8) restart(/*is_complete=*/false);
    if (is_complete_) keys_.insert(keys_.end(), keys.begin(), keys.end());
  }

  /// Ascending. Some of them may have been erased.
  std::span<const Key> distinct() {
    if (!std::ranges::is_sorted(keys_)) std::ranges::sort(keys_);
    keys_.erase(std::ranges::unique(keys_).begin(), keys_.end());
    return keys_;
  }

  void restart(bool is_complete = true) {
    keys_ = std::vector<Key>();
    is_complete_ = is_complete;
  }

 private:
  std::mutex mutex_;
  std::vector<Key> keys_;
  bool is_complete_ = false;
};

}  // namespace plait::tables
