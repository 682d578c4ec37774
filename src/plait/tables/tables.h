#pragma once

// Embedding tables: a row of floats for any 64-bit id, in memory and on disk, on one rank or many.

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>

#include "plait/comm/comm.h"
#include "plait/core/tensor.h"
#include "plait/tables/options.h"

namespace plait::tables {

class Store;
class TableImpl;

/// A gradient holds NaN or infinity.
class PLAIT_API NonFiniteGradient : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

struct StorageOptions {
  /// The most bytes of rows and optimizer state in memory. By default, no limit.
  std::optional<int64_t> memory;
  /// Where the other rows go. It is scratch space, which the ranks of a job may share.
  std::optional<std::filesystem::path> disk;
  /// The most bytes of rows and optimizer state on GPUs, which hold copies of the rows in use. By default, no limit.
  std::optional<int64_t> device_memory{};
};

/// One budget for any number of this rank's tables. Its copies are the same storage.
class PLAIT_API Storage {
 public:
  explicit Storage(StorageOptions options = {});

 private:
  friend class TableImpl;

  std::shared_ptr<Store> store_;
};

/// Where a table lives. That changes none of its values, but for a GPU's rounding.
struct Placement {
  Storage storage{StorageOptions{}};
  /// It must outlive the table.
  comm::Communicator* comm = nullptr;
  /// Where lookups and updates run, and their tensors are: "cpu", "cuda" or "cuda:N".
  std::string device{"cpu"};
};

enum class Pooling : uint8_t { sum, mean };

/// N ids, in B bags. Without offsets each id is a bag.
struct Bags {
  TensorView ids;      // int32 or int64 [N]
  TensorView offsets;  // Optional: int32 or int64 [B + 1], from 0 to N.
  TensorView weights;  // Optional for sums: f32 [N]
  Pooling mode = Pooling::sum;
};

struct Lookup {
  Bags bags;
  TensorView out;  // f32 [B, dim], whose rows are contiguous.
  /// Whether to count the ids and make rows for them. Otherwise nothing changes.
  bool train = true;
  TensorView timestamps;  // int32 or int64 [N], for training with ByTime.
  TensorView found;       // Optional output: bool [N], whether each id had a row.
};

struct Gradient {
  Bags bags;
  TensorView grads;  // Of the lookup's `out`.
  TensorView found;  // Optional: the lookup's, so that an id admitted since then gets nothing from it.
  float scale = 1;
};

/// Of this rank. The counts of events start when the table is made or loaded.
struct Stats {
  int64_t rows = 0;
  int64_t rows_in_memory = 0;
  int64_t rows_on_disk = 0;
  /// Ids that have a count, but no row yet.
  int64_t unadmitted = 0;
  /// The ids that the index has places for. It grows as needed.
  int64_t capacity = 0;
  /// What counts against the budget.
  int64_t memory_bytes = 0;
  int64_t disk_bytes = 0;
  int64_t index_bytes = 0;
  /// Of the distinct rows that each lookup needed, those that were in memory and those that were on disk.
  int64_t hits = 0;
  int64_t misses = 0;
  int64_t prefetched = 0;
  int64_t admissions = 0;
  int64_t evictions = 0;
};

/// Of this rank's copies of rows on a GPU.
struct DeviceStats {
  int64_t rows = 0;
  /// What counts against the budget.
  int64_t memory_bytes = 0;
  /// The rows that have been copied there while a call waited, and ahead of it.
  int64_t fetched = 0;
  int64_t prefetched = 0;
};

struct Exported {
  std::vector<int64_t> ids;  // Ascending.
  std::vector<float> rows;
};

struct LoadOptions {
  /// The save made after so many steps. By default, the latest.
  std::optional<int64_t> step;
  /// Which table, if there are several.
  std::optional<std::string> name;
  /// By default, as saved.
  std::optional<Sharding> sharding;
  /// Leaves out optimizer state, pending gradients and unadmitted ids. The optimizer becomes SGD, which has no state,
  /// and the table's next save must be full.
  bool rows_only = false;
};

/// Any thread may use it. A call that throws has changed nothing.
///
/// With a communicator, all ranks make the same calls in the same order, each with its own ids, and a call that fails
/// on one rank throws on all. The const ones, but for `export_rows`, need no other rank.
///
/// On a GPU, a call's kernels may still be running on its stream when it returns. The next call's follow them, on any
/// stream.
class PLAIT_API Table {
 public:
  explicit Table(const Options& options, const Placement& placement = {});
  static Table load(const std::filesystem::path& folder, const Placement& placement = {},
                    const LoadOptions& options = {});
  Table(Table&& other) noexcept;
  Table& operator=(Table&& other) noexcept;
  ~Table();

  void lookup(const Lookup& call, Stream stream = {});
  /// Starts to read the rows of a coming lookup from disk, and to copy them to a GPU. The ids may be on the host.
  void prefetch(const TensorView& ids, Stream stream = {});
  /// Adds to the gradients that the next step applies.
  void accumulate(const Gradient& call, Stream stream = {});
  /// Updates the rows that have gradients, which it multiplies by `scale`, and sweeps if a sweep is due.
  void step(float scale = 1, Stream stream = {});
  void zero_grad();
  /// Applies the eviction policy, and returns how many rows went.
  int64_t sweep(Stream stream = {});

  /// Gives ids [N] these rows, f32 [N, dim], whatever their counts. Of an id's rows, the last one stays. Either
  /// tensor may be on the host.
  void assign(const TensorView& ids, const TensorView& rows, Stream stream = {});
  /// Erases every row and count.
  void clear();

  /// An increment holds what has changed since this table's last save or load, which must be the folder's latest.
  void save(const std::filesystem::path& folder, bool incremental = false);
  /// The rows of all ranks.
  Exported export_rows() const;

  /// The rows of all ranks.
  int64_t size() const;
  int64_t steps() const;
  Stats stats() const;
  DeviceStats device_stats() const;
  /// "cpu" or "cuda:N".
  std::string device() const;
  Options options() const;
  double lr() const;
  void set_lr(double lr);
  void set_admit_after(std::optional<int64_t> count);

 private:
  friend class TableImpl;

  explicit Table(std::unique_ptr<TableImpl> impl);

  std::unique_ptr<TableImpl> impl_;
};

/// A row-major tensor that a checkpoint holds beside its tables.
struct Dense {
  DType dtype = DType::f32;
  std::vector<int64_t> shape;
  const void* data = nullptr;
  /// After a load, what keeps `data` alive.
  std::shared_ptr<const void> owner;
};

/// What else belongs to the same moment of training. Rank 0's are saved.
struct Extras {
  std::string note;
  std::map<std::string, Dense> tensors;
};

/// Commits tables, which have different names and the same communicator, and the extras together.
PLAIT_API void save(const std::filesystem::path& folder, std::span<Table* const> tables, const Extras& extras = {},
                    bool incremental = false);

/// Replaces the contents and options of all these tables, or of none: `check` may throw to refuse the extras. Their
/// names, widths and kinds of optimizer and eviction must be the checkpoint's.
///
/// With `rows_only`, as in `LoadOptions`, each table keeps its own optimizer, of any kind, whose state starts afresh.
PLAIT_API Extras load(const std::filesystem::path& folder, std::span<Table* const> tables,
                      std::optional<int64_t> step = {}, const std::function<void(const Extras&)>& check = {},
                      bool rows_only = false);

/// Only the extras. It needs no other rank.
PLAIT_API Extras load_extras(const std::filesystem::path& folder, std::optional<int64_t> step = {});

}  // namespace plait::tables
