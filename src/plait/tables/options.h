#pragma once

// What a table is. docs/tables.md gives the formulas.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace plait::tables {

struct SGD {
  double lr = 0.01;
  double weight_decay = 0;
};

struct Adagrad {
  double lr = 0.01;
  double eps = 1e-10;
  double initial_accumulator_value = 0;
};

/// Adagrad with one sum for a whole row.
struct RowwiseAdagrad {
  double lr = 0.01;
  double eps = 1e-10;
  double weight_decay = 0;
  bool decoupled = false;
};

/// Lazy, like PyTorch's SparseAdam: rows with no gradient keep their moments.
struct Adam {
  double lr = 0.001;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
};

struct FTRL {
  double lr = 0.001;
  double l1 = 0;
  double l2 = 0;
  double shrink = 0;
  double initial_accumulator_value = 0.1;
};

using Optimizer = std::variant<SGD, Adagrad, RowwiseAdagrad, Adam, FTRL>;

struct Constant {
  double value = 0;
};

struct Uniform {
  double low = -0.05;
  double high = 0.05;
};

struct Normal {
  double mean = 0;
  double std = 0.05;
};

/// Within two `std` of the mean.
struct TruncatedNormal {
  double mean = 0;
  double std = 0.05;
};

using Initializer = std::variant<TruncatedNormal, Normal, Uniform, Constant>;

/// A policy's `every` is the steps between sweeps. With 0, only `Table::sweep` sweeps.
constexpr int64_t kDefaultSweepSteps = 100;

/// Evicts ids last seen `ttl` or more before the latest timestamp.
struct ByTime {
  int64_t ttl = 0;
  int64_t every = kDefaultSweepSteps;
};

/// Evicts ids that the last `ttl` steps have not seen.
struct BySteps {
  int64_t ttl = 0;
  int64_t every = kDefaultSweepSteps;
};

/// Keeps the `capacity` most recent rows of all ranks together.
struct LRU {
  int64_t capacity = 0;
  int64_t every = kDefaultSweepSteps;
};

/// Keeps the `capacity` most frequent.
struct LFU {
  int64_t capacity = 0;
  int64_t every = kDefaultSweepSteps;
};

using Eviction = std::variant<ByTime, BySteps, LRU, LFU>;

enum class Sharding : uint8_t { rows, replicated };

constexpr int64_t kMaxDim = 8192;

/// The same on all ranks. A checkpoint holds them.
struct Options {
  int64_t dim = 0;
  std::string name;
  Optimizer optimizer = Adagrad{.lr = 0.1};
  /// A row's first values depend on the seed, the name and its id alone.
  Initializer initializer;
  uint64_t seed = 0;
  /// An id gets a row once training has seen it this often.
  std::optional<int64_t> admit_after;
  std::optional<Eviction> evict;
  /// It reads as zeros, owns no row, and is no part of a bag's length.
  std::optional<int64_t> padding_id;
  /// What an id with no row reads as. Empty means zeros.
  std::vector<float> default_row;
  Sharding sharding = Sharding::rows;
};

}  // namespace plait::tables
