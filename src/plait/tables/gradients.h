#pragma once

#include <memory>
#include <vector>

#include "plait/backend/backend.h"
#include "plait/core/region.h"
#include "plait/tables/index/index.h"

namespace plait::tables {

/// One call's gradient for each of some keys, as weighted rows that are not yet summed.
struct GradientTerms {
  BagSums bags() const { return {rows, members.data(), weights.empty() ? nullptr : weights.data(), starts, scale}; }
  /// Returns whether the results are finite.
  bool sum(const HostBackend& backend, int64_t dim, RowMatrix<float> out, bool adds = false) const;

  RowMatrix<const float> rows;
  int64_t row_count = 0;
  float scale = 1;
  std::vector<uint32_t> starts;
  std::vector<uint32_t> members;
  std::vector<float> weights;
};

/// The sum of the gradients of each key since the last step.
///
/// If a step has only one gradient call, and that call has bags, its terms are kept as they came and summed by the
/// optimizer's kernel. That takes far less memory than a row for each key. The bits are the same either way.
class Gradients {
 public:
  Gradients(const HostBackend& backend, int64_t dim) : backend_(backend), dim_(dim) {}

  std::span<const Key> keys() const { return keys_; }
  RowMatrix<const float> sums();
  /// Each key's sum of squares.
  std::vector<double> squared_norms() const;
  /// Fills in the gradients of the keys in `run`.
  void describe(Interval run, UpdateRowsArgs& update) const;

  /// Computes the new sums of some distinct keys, and returns whether they are finite. May take the contents of
  /// `terms`.
  bool stage(std::span<const Key> keys, GradientTerms& terms);
  /// Returns room for the new sums of `keys`. Unless `keys()` is empty, the room is filled with their sums so far.
  RowMatrix<float> stage(std::span<const Key> keys);
  /// Takes the staged sums, but for the keys at the positions `dropped`, which ascend.
  void commit(std::span<const Key> keys, std::span<const uint32_t> dropped);
  void clear();

 private:
  RowMatrix<float> matrix() const { return {sums_.data<float>(), dim_}; }
  void reserve(int64_t rows);
  bool defer(GradientTerms& terms);
  void sum_deferred();

  const HostBackend& backend_;
  int64_t dim_;
  std::vector<Key> keys_;
  /// A row for each key, followed by the staged rows, so that a step's first gradient is never copied.
  Region sums_;
  int64_t room_ = 0;
  /// Each key's row of `sums_`. Only a second gradient in a step needs this index.
  std::unique_ptr<Index> rows_;
  std::vector<uint32_t> staged_rows_;
  bool is_deferred_ = false;
  GradientTerms deferred_;
  Buffer deferred_rows_;
};

}  // namespace plait::tables
