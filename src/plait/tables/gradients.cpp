#include "plait/tables/gradients.h"

#include <atomic>
#include <cmath>
#include <numeric>

#include "plait/tables/runs.h"

namespace plait::tables {

constexpr uint32_t kNoSumYet = UINT32_MAX;

bool GradientTerms::sum(const HostBackend& backend, int64_t dim, RowMatrix<float> out, bool adds) const {
  std::atomic<bool> finite = true;
  for_bag_runs(starts, dim, [&](Interval run) {
    if (!backend.sum_bags({bags().part(run.begin, run.size()), dim, out.from(run.begin), adds})) finite = false;
  });
  return finite;
}

void Gradients::reserve(int64_t rows) {
  if (rows > room_) sums_.resize(rows * dim_ * sizeof(float));
  room_ = std::max(room_, rows);
}

RowMatrix<const float> Gradients::sums() {
  if (!keys_.empty()) sum_deferred();
  return matrix();
}

std::vector<double> Gradients::squared_norms() const {
  std::vector<double> norms(keys_.size());
  // The runs are short, so that deferred sums are made and used in the cache.
  for_runs(std::ssize(keys_), rows_per_run(8 * dim_), [&](Interval run) {
    thread_local Buffer scratch;
    const RowMatrix<float> sums = is_deferred_
                                      ? RowMatrix<float>{ensure_capacity<float>(scratch, run.size() * dim_), dim_}
                                      : matrix().from(run.begin);
    if (is_deferred_) backend_.sum_bags({deferred_.bags().part(run.begin, run.size()), dim_, sums});
    for (int64_t i = 0; i < run.size(); ++i) {
      norms[run.begin + i] =
          std::transform_reduce(sums[i], sums[i + 1], 0.0, std::plus(), [](double x) { return x * x; });
    }
  });
  return norms;
}

void Gradients::describe(Interval run, UpdateRowsArgs& update) const {
  if (is_deferred_) {
    update.bags = deferred_.bags().part(run.begin, run.size());
  } else {
    update.gradients = matrix().from(run.begin);
  }
}

/// Defers summing only if no sum can overflow, since an overflow must be reported by the present call.
bool Gradients::defer(GradientTerms& terms) {
  const double weight = terms.weights.empty() ? 1 : backend_.largest_magnitude(terms.weights);
  const double gain = weight * std::max(std::abs(terms.scale), 1.0F) * static_cast<double>(terms.members.size());
  const RowMatrix<float> copy{ensure_capacity<float>(deferred_rows_, terms.row_count * dim_), dim_};
  std::atomic<bool> safe = std::isfinite(terms.scale);
  for_runs(terms.row_count, rows_per_run(4 * dim_), [&](Interval run) {
    for (int64_t row = run.begin; row < run.end; ++row) std::copy_n(terms.rows[row], dim_, copy[row]);
    const double bound = gain * backend_.largest_magnitude({copy[run.begin], copy[run.end]});
    if (!(bound < std::numeric_limits<float>::max() / 4)) safe = false;
  });
  if (!safe) return false;
  std::swap(deferred_, terms);
  deferred_.rows = copy;
  return true;
}

void Gradients::sum_deferred() {
  if (!is_deferred_) return;
  reserve(std::ssize(deferred_.starts) - 1);
  deferred_.sum(backend_, dim_, matrix());
  is_deferred_ = false;
}

bool Gradients::stage(std::span<const Key> keys, GradientTerms& terms) {
  if (keys_.empty()) {
    is_deferred_ = terms.row_count < std::ssize(keys) && defer(terms);
    if (is_deferred_) return true;
  }
  return terms.sum(backend_, dim_, stage(keys), /*adds=*/!keys_.empty());
}

RowMatrix<float> Gradients::stage(std::span<const Key> keys) {
  sum_deferred();
  reserve(std::ssize(keys_) + std::ssize(keys));
  const RowMatrix<float> staged = matrix().from(std::ssize(keys_));
  if (keys_.empty()) return staged;

  if (!rows_) rows_ = std::make_unique<Index>();
  for (int64_t row = rows_->size(); row < std::ssize(keys_); ++row)
    rows_->insert(keys_[row], EntryKind::in_memory, row);
  staged_rows_.resize(keys.size());
  for_runs(std::ssize(keys), rows_per_run(dim_), [&](Interval run) {
    rows_->find_each(slice(keys, run), [&](size_t i, const Entry* entry) {
      staged_rows_[run.begin + i] = entry != nullptr ? entry->place : kNoSumYet;
      if (entry != nullptr) {
        std::copy_n(matrix()[entry->place], dim_, staged[run.begin + i]);
      } else {
        std::fill_n(staged[run.begin + i], dim_, 0);
      }
    });
  });
  return staged;
}

void Gradients::commit(std::span<const Key> keys, std::span<const uint32_t> dropped) {
  const bool is_first = keys_.empty();
  if (is_first && dropped.empty()) return keys_.assign(keys.begin(), keys.end());
  sum_deferred();
  const RowMatrix<float> staged = matrix().from(std::ssize(keys_));
  for (uint32_t i = 0; i < keys.size(); ++i) {
    if (!dropped.empty() && dropped.front() == i) {
      dropped = dropped.subspan(1);
      continue;
    }
    const bool is_new = is_first || staged_rows_[i] == kNoSumYet;
    float* sum = matrix()[is_new ? keys_.size() : staged_rows_[i]];
    if (sum != staged[i]) std::copy_n(staged[i], dim_, sum);
    if (is_new) keys_.push_back(keys[i]);
  }
}

void Gradients::clear() {
  keys_.clear();
  rows_.reset();
  is_deferred_ = false;
}

}  // namespace plait::tables
