#include "plait/tables/bags.h"

#include <numeric>

#include "plait/tables/runs.h"

namespace plait::tables {

constexpr int64_t kMaxIds = INT32_MAX;

void check_integers(const ops::Checker& check, std::string_view name, const TensorView& tensor) {
  check(name, tensor)
      .given()
      .indices()
      .of_rank(1, "[N]")
      .expect(tensor.size() <= kMaxIds, "have at most ", kMaxIds, " elements");
}

std::span<const int64_t> read_integers(const ops::Checker& check, std::string_view name, const TensorView& tensor,
                                       std::vector<int64_t>& spare) {
  check_integers(check, name, tensor);
  if (tensor.dtype == DType::int64 && tensor.strides[0] == 1)
    return {static_cast<const int64_t*>(tensor.data), static_cast<size_t>(tensor.size())};
  spare.resize(tensor.size());
  for (int64_t i = 0; i < std::ssize(spare); ++i) spare[i] = index_of(tensor, i);
  return spare;
}

RowMatrix<float> read_rows(const ops::Checker& check, std::string_view name, const TensorView& tensor, int64_t count,
                           int64_t dim) {
  check(name, tensor)
      .given()
      .of_type(DType::f32)
      .of_shape({count, dim})
      .expect(count == 0 || dim == 1 || tensor.strides[1] == 1, "have contiguous rows");
  return {tensor.floats(), tensor.strides[0]};
}

int64_t check_bags(const ops::Checker& check, const Bags& bags, const TensorView& mask) {
  check_integers(check, "ids", bags.ids);
  const int64_t total = bags.ids.size();
  check("weights", bags.weights)
      .of_type(DType::f32)
      .of_shape({total})
      .expect(bags.mode == Pooling::sum, "go with the mode sum");
  check("found", mask).of_type(DType::boolean).of_shape({total});
  check("offsets", bags.offsets)
      .indices()
      .of_rank(1, "[B + 1]")
      .expect(0 < bags.offsets.size() && bags.offsets.size() <= kMaxIds, "have one element more than there are bags");
  return bags.offsets ? bags.offsets.size() - 1 : total;
}

void check_offsets(const ops::Checker& check, const TensorView& offsets, int64_t total) {
  const ops::Argument argument = check.list("offsets", offsets);
  const int64_t first = index_of(argument.view(), 0);
  const int64_t last = index_of(argument.view(), offsets.size() - 1);
  argument
      .expect(first == 0 && last == total, "run from 0 to the number of ids, ", total, ", got ", first, " to ", last)
      .ascending();
}

void check_lookup(const ops::Checker& check, const Lookup& call, int64_t count, int64_t dim, bool needs_timestamps) {
  const ops::Shape like_ids = call.bags.ids;
  read_rows(check, "out", call.out, count, dim);
  check("out", call.out).writable();
  check("found", call.found).of_type(DType::boolean).of_shape(like_ids).contiguous();
  check("timestamps", call.timestamps).indices().of_shape(like_ids);
  check.that(call.timestamps || !needs_timestamps || call.bags.ids.size() == 0,
             "a table that evicts by time needs timestamps for training");
}

void BagPooler::assign_singles(int64_t count) {
  count_ = count;
  starts_.clear();
  weights_.clear();
}

void BagPooler::assign(const ops::Checker& check, const Bags& bags, std::optional<int64_t> padding_id,
                       const TensorView& mask) {
  assign_singles(check_bags(check, bags, mask));
  ids_ = read_integers(check, "ids", bags.ids, copied_ids_);
  if (const TensorView& offsets = bags.offsets) {
    check_offsets(check, offsets, std::ssize(ids_));
    starts_.resize(count_ + 1);
    for (int64_t b = 0; b <= count_; ++b) starts_[b] = index_of(offsets, b);
  }
  if (bags.weights || mask || (bags.offsets && bags.mode == Pooling::mean)) weigh(bags, padding_id, mask);
}

void BagPooler::weigh(const Bags& bags, std::optional<int64_t> padding_id, const TensorView& mask) {
  if (starts_.empty()) {
    starts_.resize(count_ + 1);
    std::iota(starts_.begin(), starts_.end(), 0);
  }
  weights_.assign(ids_.size(), 1);
  for (int64_t i = 0; bags.weights && i < std::ssize(ids_); ++i) weights_[i] = *bags.weights.floats(i);
  for (int64_t b = 0; bags.mode == Pooling::mean && b < count_; ++b) {
    const int64_t length = bag(b).size() - (padding_id ? std::ranges::count(slice(ids_, bag(b)), *padding_id) : 0);
    std::ranges::fill(slice(weights_, bag(b)), 1 / static_cast<float>(std::max<int64_t>(length, 1)));
  }
  for (int64_t i = 0; mask && i < std::ssize(ids_); ++i) weights_[i] *= *mask.address(i) == std::byte{0} ? 0.0F : 1.0F;
}

void BagPooler::pool(const HostBackend& backend, const DistinctKeys& distinct, std::span<const uint32_t> slots,
                     RowMatrix<const float> rows, int64_t dim, RowMatrix<float> out) {
  members_.resize(distinct.ids().size());
  // A pass of its own, since the rows would push what it reads out of the cache.
  for_runs(std::ssize(members_), kKeysPerRun, [&](Interval run) { distinct.spread(slots, run, members_.data()); });
  if (starts_.empty()) {
    return for_runs(count_, rows_per_run(dim),
                    [&](Interval run) { backend.copy_rows({rows, dim, slice(members_, run), out.from(run.begin)}); });
  }
  for_bag_runs(starts_, dim, [&](Interval run) {
    const BagSums bags{rows, members_.data(), weights_.empty() ? nullptr : weights_.data(), starts_};
    backend.sum_bags({bags.part(run.begin, run.size()), dim, out.from(run.begin)});
  });
}

void BagPooler::unpool(DistinctKeys& distinct, RowMatrix<const float> gradients, float scale, GradientTerms& terms) {
  const DistinctKeys::Groups& groups = distinct.groups();
  const std::span<const uint32_t> positions = groups.positions;
  terms.rows = gradients;
  terms.row_count = count_;
  terms.scale = scale;
  terms.starts = groups.starts;
  terms.members.resize(positions.size());
  terms.weights.resize(weights_.size());
  const bool pooled = !starts_.empty();
  if (pooled) {
    bag_of_.resize(positions.size());
    for_bag_runs(starts_, 1, [&](Interval run) {
      for (int64_t b = run.begin; b < run.end; ++b) std::ranges::fill(slice(bag_of_, bag(b)), b);
    });
  }
  for_runs(std::ssize(positions), kKeysPerRun, [&](Interval run) {
    for (int64_t j = run.begin; j < run.end; ++j) terms.members[j] = pooled ? bag_of_[positions[j]] : positions[j];
    for (int64_t j = run.begin; !weights_.empty() && j < run.end; ++j) terms.weights[j] = weights_[positions[j]];
  });
}

}  // namespace plait::tables
