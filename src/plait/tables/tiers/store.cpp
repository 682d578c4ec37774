#include "plait/tables/tiers/store.h"

#include "plait/tables/runs.h"
#include "plait/tables/tiers/tiered_rows.h"

namespace plait::tables {
namespace {

constexpr std::string_view kRowFileEnding = ".plait-rows";

}  // namespace

Storage::Storage(StorageOptions options)
    : store_(new Store(std::move(options)), [](Store* store) {
        if (store->process.is_this_one()) delete store;
      }) {}

Store::Lock::Lock(Store& store, Purpose purpose) : store_(store), nested_(store.holder_ == std::this_thread::get_id()) {
  store.process.require_this_one("table");
  require<Error>(!nested_ || purpose == Purpose::cleanup,
                 "a table cannot be used from inside a call on its storage, as by a signal handler");
  if (nested_) return;
  ++store.callers_waiting_;
  store.mutex_.lock();
  --store.callers_waiting_;
  store.holder_ = std::this_thread::get_id();
}

Store::Lock::~Lock() {
  if (nested_) return;
  if (!store_.tasks_.empty()) store_.changed_.notify_one();
  store_.holder_ = std::thread::id();
  store_.mutex_.unlock();
}

Store::Store(StorageOptions options) : options_(std::move(options)) {
  require(options_.memory.value_or(1) > 0, "Storage: memory must be above 0, got ", options_.memory.value_or(0));
  require(options_.device_memory.value_or(1) > 0, "Storage: device_memory must be above 0, got ",
          options_.device_memory.value_or(0));
  if (!options_.disk) return;
  require(options_.memory.has_value(), "Storage: a disk needs a memory budget, beyond which rows go there");
  require(!options_.disk->empty(), "Storage: disk must name a folder");
  options_.disk = std::filesystem::absolute(*options_.disk);
}

Store::~Store() {
  if (!prefetcher_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  prefetcher_.join();
}

void Store::claim(std::optional<int> rank) {
  // Ranks that are threads of one process would deadlock on a shared store's lock.
  require(!rank || rank_.value_or(*rank) == rank, "a Storage serves one rank, but rank ", rank_.value_or(0),
          " and rank ", rank.value_or(0), " both use this one");
  if (options_.disk && !folder_) {
    const Folder& folder = folder_.emplace(*options_.disk / concat("rank-", rank.value_or(0)), Folder::Use::writing);
    if (!folder.try_lock()) {
      folder_.reset();
      fail<DiskError>(
          options_.disk->native(),
          " is in use: a table of another Storage holds it. Share that Storage, or give this one another folder");
    }
    folder.remove_files([](const std::string& name) { return name.ends_with(kRowFileEnding); });  // Left by a crash.
  }
  if (rank) rank_ = rank;
}

std::filesystem::path Store::new_file() { return folder_.value().path() / concat(files_made_++, kRowFileEnding); }

void Store::attach(TieredRows& table) {
  for (const TieredRows* other : tables_) table.clock() = std::max(table.clock(), other->clock());
  tables_.push_back(&table);
}

void Store::detach(const TieredRows& table) {
  std::erase(tables_, &table);
  std::erase_if(tasks_, [&](const PrefetchTask& task) { return task.rows == &table; });
  if (tables_.empty()) folder_.reset();
}

int64_t Store::most_rows(int64_t row_bytes) const { return options_.memory.value_or(INT64_MAX) / row_bytes; }

int64_t Store::unclaimed_bytes() const {
  int64_t bytes = options_.memory.value_or(INT64_MAX);
  for (const TieredRows* table : tables_) bytes -= table->memory().slots() * table->memory().row_bytes();
  return bytes;
}

void Store::require_room(const TieredRows& requester, int64_t in_use, int64_t missing) const {
  if (!options_.memory) return;
  int64_t bytes = (has_disk() ? in_use : missing) * requester.memory().row_bytes();
  if (!has_disk()) {
    for (const TieredRows* table : tables_) bytes += table->memory().rows() * table->memory().row_bytes();
  }
  if (bytes <= *options_.memory) return;
  const std::string sizes =
      concat(ByteCount{bytes}, " (", bytes, " bytes), but the memory budget is ", ByteCount{*options_.memory});
  if (has_disk()) fail<OutOfMemoryError>("the ", in_use, " distinct rows of this call need ", sizes);
  fail<OutOfMemoryError>("the rows of this storage would need ", sizes,
                         "; raise it, or give the Storage a disk folder");
}

// The tables' clocks act as one: a table whose clock is a whole turn behind the requester's advances next, and loses
// its cold rows.
int64_t Store::grant(const TieredRows& requester, int64_t needed, int64_t wanted) {
  const int64_t row_bytes = requester.memory().row_bytes();
  for (TieredRows* other : tables_) {
    if (other != &requester && unclaimed_bytes() < wanted * row_bytes) other->trim();
  }
  while (has_disk() && unclaimed_bytes() < wanted * row_bytes) {
    TieredRows* furthest_behind = nullptr;
    for (TieredRows* other : tables_) {
      if (other == &requester || other->memory().slots() == 0) continue;
      if (furthest_behind == nullptr || other->clock() < furthest_behind->clock()) furthest_behind = other;
    }
    if (furthest_behind == nullptr) break;
    const bool lags = furthest_behind->clock() <= requester.clock() - 1;
    const int64_t bytes = (lags ? wanted : needed) * row_bytes - unclaimed_bytes();
    if (bytes <= 0) break;
    // A table whose clock has long stood still is not made to catch up all at once.
    furthest_behind->clock() = std::max(furthest_behind->clock(), requester.clock() - 2);
    furthest_behind->release_slots(ceil_div(bytes, furthest_behind->memory().row_bytes()));
  }
  return std::min(wanted, unclaimed_bytes() / row_bytes);
}

void Store::prefetch(TieredRows& rows, const void* tag, std::span<const Key> keys) {
  if (!has_disk()) return;
  if (!prefetcher_.joinable()) prefetcher_ = std::thread([this] { with_threads(1, [this] { serve(); }); });
  cancel_prefetch(tag);
  tasks_.push_back({&rows, tag, {keys.begin(), keys.end()}});
}

void Store::cancel_prefetch(const void* tag) {
  std::erase_if(tasks_, [&](const PrefetchTask& task) { return task.tag == tag; });
}

void Store::serve() {
  constexpr int64_t kKeysPerLock = 1024;  // So that a caller never waits long for the lock.
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || (!tasks_.empty() && callers_waiting_ == 0); });
    if (closing_) return;
    auto& [rows, tag, keys] = tasks_.front();
    const int64_t count = std::min({std::ssize(keys), kKeysPerLock, most_rows(rows->memory().row_bytes()) / 2 + 1});
    try {
      rows->prefetch(std::span(keys).last(count));
      keys.resize(keys.size() - count);
    } catch (const std::exception&) {
      keys.clear();  // The lookup will hit the same error, and can report it to its caller.
    }
    if (keys.empty()) tasks_.pop_front();
  }
}

}  // namespace plait::tables
