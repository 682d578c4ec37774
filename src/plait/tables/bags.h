#pragma once

#include <optional>

#include "plait/ops/checker.h"
#include "plait/tables/gradients.h"
#include "plait/tables/index/distinct_keys.h"
#include "plait/tables/tables.h"

namespace plait::tables {

/// Checks that `tensor` is [N] integers.
void check_integers(const ops::Checker& check, std::string_view name, const TensorView& tensor);

/// Checks the same. They are copied to `spare` unless they are consecutive int64.
std::span<const int64_t> read_integers(const ops::Checker& check, std::string_view name, const TensorView& tensor,
                                       std::vector<int64_t>& spare);

/// Checks that `tensor` is f32 [count, dim], with contiguous rows.
RowMatrix<float> read_rows(const ops::Checker& check, std::string_view name, const TensorView& tensor, int64_t count,
                           int64_t dim);

/// Checks all but the elements, and returns how many bags there are.
int64_t check_bags(const ops::Checker& check, const Bags& bags, const TensorView& mask = {});
/// Checks the elements of offsets into `total` ids.
void check_offsets(const ops::Checker& check, const TensorView& offsets, int64_t total);
/// Checks what a lookup has beside its `count` bags.
void check_lookup(const ops::Checker& check, const Lookup& call, int64_t count, int64_t dim, bool needs_timestamps);

/// The checked bags of one call. Pools rows into the bags, and maps the bags' gradients back to keys.
class BagPooler {
 public:
  /// Occurrences that `mask` has as false get a weight of zero.
  void assign(const ops::Checker& check, const Bags& bags, std::optional<int64_t> padding_id,
              const TensorView& mask = {});
  /// Makes each of `count` ids a bag of its own.
  void assign_singles(int64_t count);

  std::span<const int64_t> ids() const { return ids_; }
  int64_t count() const { return count_; }

  /// Sums `rows` into bags. `slots` gives the row of each distinct key.
  void pool(const HostBackend& backend, const DistinctKeys& distinct, std::span<const uint32_t> slots,
            RowMatrix<const float> rows, int64_t dim, RowMatrix<float> out);
  /// The reverse of `pool`: lists in `terms` which bags' `gradients` add up to each distinct key's gradient.
  void unpool(DistinctKeys& distinct, RowMatrix<const float> gradients, float scale, GradientTerms& terms);

 private:
  void weigh(const Bags& bags, std::optional<int64_t> padding_id, const TensorView& mask);
  Interval bag(int64_t number) const { return {starts_[number], starts_[number + 1]}; }

  std::span<const int64_t> ids_;
  int64_t count_ = 0;
  std::vector<int64_t> copied_ids_;
  std::vector<uint32_t> starts_;  // Empty for single ids with no weights.
  std::vector<float> weights_;    // Empty if all are 1.
  std::vector<uint32_t> bag_of_;
  std::vector<uint32_t> members_;
};

}  // namespace plait::tables
