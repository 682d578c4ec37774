// Sending tokens to experts and back, within one process.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "plait/backend/cpu/kernels/for_rows.h"
#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/matmul/panels.h"
#include "plait/backend/cpu/kernels/strided_row.h"
#include "plait/core/buffer.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

thread_local Buffer row_memory;
thread_local Buffer sorted_pairs_memory;

/// Calls `visit(element, token, k)` over an int32 or int64 matrix.
void for_each_index(const TensorView& indices, const auto& visit) {
  // Local copies, because the compiler must assume that a store could alias the fields of `indices`.
  const auto walk = [&, shape = indices.shape, strides = indices.strides](auto* first) {
    for (int64_t token = 0; token < shape[0]; ++token) {
      for (int64_t k = 0; k < shape[1]; ++k) visit(first[token * strides[0] + k * strides[1]], token, k);
    }
  };
  indices.dtype == DType::int32 ? walk(static_cast<int32_t*>(indices.data)) : walk(static_cast<int64_t*>(indices.data));
}

/// The pairs (token, k) of a matrix of keys, sorted stably by key. Pairs whose key is -1 are left out. The memory is
/// thread-local, so a thread may have only one instance at a time.
class SortedPairs {
 public:
  struct RoutedPair {
    int64_t token;
    int64_t k;
  };

  SortedPairs(const TensorView& keys, int64_t count)
      : starts_(ensure_capacity<int64_t>(sorted_pairs_memory, count + 2 + 2 * keys.size())),
        pairs_(reinterpret_cast<RoutedPair*>(starts_ + count + 2)) {
    const auto each = [&](const auto& visit) {
      for_each_index(keys, [&](auto& key, int64_t token, int64_t k) {
        if (key >= 0) visit(key, RoutedPair{token, k});
      });
    };
    std::fill_n(starts_, count + 2, 0);
    each([&](int64_t key, RoutedPair) { ++starts_[key + 2]; });
    std::partial_sum(starts_, starts_ + count + 2, starts_);
    each([&](int64_t key, RoutedPair pair) { pairs_[starts_[key + 1]++] = pair; });
  }

  int64_t start(int64_t key) const { return starts_[key]; }
  std::span<const RoutedPair> operator[](int64_t key) const {
    return {pairs_ + starts_[key], pairs_ + starts_[key + 1]};
  }

 private:
  int64_t* starts_;
  RoutedPair* pairs_;
};

/// A weighted sum of rows, in f32 and in the order given. The memory is thread-local, so a thread may have only one
/// instance at a time.
///
/// Rows of one type and layout are queued until there are several. They are then read side by side, which uses memory
/// bandwidth better, and summed in registers.
class RowSum {
 public:
  explicit RowSum(int64_t width) : width_(width) {}

  void add(const StridedRow& row, float weight = 1) {
    if (!row) return;
    if (count_ == kMaxRows || (count_ > 0 && !alike(row, rows_[0]))) sum_into(partial());
    rows_[count_] = row;
    weights_[count_++] = weight;
  }

  void write(const StridedRow& out) {
    if (count_ == 0) return out.fill(0);
    const bool is_plain_bf16 = out.dtype == DType::bf16 && out.is_dense() && width_ % (4 * int64_t{kLanes}) == 0;
    if (alike(out, rows_[0])) return is_plain_bf16 && !has_partial_ ? sum_bf16_into(out) : sum_into(out);
    sum_into(partial());
    copy_row(partial(), out);
  }

 private:
  static constexpr int kMaxRows = 8;

  static bool alike(const StridedRow& a, const StridedRow& b) {
    return a.dtype == b.dtype && a.is_dense() == b.is_dense();
  }
  StridedRow partial() const { return {ensure_capacity<std::byte>(row_memory, 4 * width_), DType::f32, 1, width_}; }

  [[gnu::flatten]] void sum_into(const StridedRow& out) {
    const DenseRow<DType::f32> earlier = has_partial_ ? partial() : StridedRow{};
    const auto sum = [&]<class Typed>(Typed /*kind*/, const auto target) {
      constexpr int kVectors = 4;
      const int count = count_;
      const auto part = [&](int64_t first, int64_t lanes) {
        std::array<Floats, kVectors> sums{};
        const auto each = [&](const auto& body) {
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) body(sums[v], first + v * kLanes, lanes - v * kLanes);
        };
        if (earlier.size > 0) each([&](Floats& total, int64_t i, int64_t left) { total = earlier.load(i, left); });
        for (int n = 0; n < count; ++n) {
          const Typed row = rows_[n];
          const Floats weight = splat(weights_[n]);
          each([&](Floats& total, int64_t i, int64_t left) { total = fma(row.load(i, left), weight, total); });
        }
        each([&](Floats& total, int64_t i, int64_t left) { target.store(i, left, total); });
      };
      int64_t first = 0;
      for (; first + kVectors * kLanes <= target.size; first += kVectors * kLanes) part(first, kVectors * kLanes);
      if (first < target.size) part(first, target.size - first);
    };
    visit_row_type(rows_[0], [&]<class Typed>() {
      alike(out, rows_[0]) ? sum(Typed(rows_[0]), Typed(out)) : sum(Typed(rows_[0]), DenseRow<DType::f32>(out));
    });
    has_partial_ = true;
    count_ = 0;
  }

  /// The usual case. Even and odd elements are summed apart, which needs no shuffle.
  [[gnu::flatten]] void sum_bf16_into(const StridedRow& out) const {
    using Row = DenseRow<DType::bf16>;
    const int count = count_;
    for (int64_t at = 0, end = width_ * Row::kBytes; at < end; at += 2 * sizeof(Words)) {
      std::array<Floats, 4> sums{};
      for (int n = 0; n < count; ++n) {
        unrolled<4>([&](int i) {
          const Floats value = Row::load_two(rows_[n].data + at + i / 2 * sizeof(Words))[i % 2];
          sums[i] = fma(value, splat(weights_[n]), sums[i]);
        });
      }
      unrolled<2>([&](int i) { Row::store_two(out.data + at + i * sizeof(Words), sums[2 * i], sums[2 * i + 1]); });
    }
  }

  int64_t width_;
  std::array<StridedRow, kMaxRows> rows_;
  std::array<float, kMaxRows> weights_{};
  int count_ = 0;
  bool has_partial_ = false;
};

float weight_of(const ops::MoeUnpermute& call, int64_t token, int64_t k) {
  return call.weights ? row_of(call.weights, token)[k] : 1;
}

/// The row of `table` that a pair's entry in `indices` names, if any.
StridedRow indexed_row(const TensorView& table, const TensorView& indices, int64_t token, int64_t k) {
  const int64_t index = table ? index_of(indices, token, k) : -1;
  return index >= 0 ? row_of(table, index) : StridedRow{};
}

/// Writes a token, and returns its scale if quantization is dynamic.
float write_routed_row(const ops::MoePermute& call, const StridedRow& x, int64_t expert, const StridedRow& out) {
  if (out.dtype != DType::int8) {
    copy_row(x, out);
    return 1;
  }
  if (!call.scales) {
    const float scale = row_of(call.quant.scale)[0];
    const float offset = row_of(call.quant.offset)[0];
    read_row(x, [&](int64_t i, Floats value) { out.store(i, value * scale + offset); });
    return 1;
  }
  const auto view = [](const StridedRow& row) {
    return TensorView{row.data, row.dtype, Device::cpu, 1, {row.size}, {row.stride}};
  };
  float scale = 0;
  quantize_token({view(x), call.smooth[expert], view(out), reinterpret_cast<std::byte*>(&scale)});
  return scale;
}

/// out[key] = Σ weight·dout[token] over the pairs with that key.
void gather_gradients(const ops::MoeUnpermute& call, const TensorView& dout, const TensorView& keys,
                      const TensorView& out) {
  if (!out) return;
  const SortedPairs sorted(keys, out.shape[0]);
  for_rows(out.shape[0], out.width(), [&](int64_t key) {
    RowSum sum(out.width());
    for (const auto [token, k] : sorted[key]) sum.add(row_of(dout, token), weight_of(call, token, k));
    sum.write(row_of(out, key));
  });
}

}  // namespace

void moe_permute(const ops::MoePermute& call) {
  const int64_t experts = call.counts.shape[0];
  const bool has_capacity = call.rows.rank == 3;
  const int64_t capacity = has_capacity ? call.rows.shape[1] : 0;
  const int64_t rows = has_capacity ? experts * capacity : call.rows.shape[0];
  const SortedPairs sorted(call.expert_ids, experts);
  const auto first_row = [&](int64_t expert) { return has_capacity ? expert * capacity : sorted.start(expert); };

  const TensorView row_of_pair = call.row_of;  // A local copy, which no store can alias.
  for_each_index(row_of_pair, [](auto& row, int64_t, int64_t) { row = -1; });
  for (int64_t expert = 0; expert < experts; ++expert) {
    const auto pairs = sorted[expert];
    const int64_t kept = std::clamp<int64_t>(has_capacity ? capacity : rows - first_row(expert), 0, std::ssize(pairs));
    set_index(call.counts, expert, 0, kept);
    if (call.offered) set_index(call.offered, expert, 0, std::ssize(pairs));
    for (int64_t row = first_row(expert); const auto [token, k] : pairs.first(kept))
      set_index(row_of_pair, token, k, row++);
  }

  const bool copies_bytes =
      call.rows.dtype == call.x.dtype && row_of(call.x).is_dense() && row_of(call.rows).is_dense();
  const int64_t bytes = call.x.width() * bit_width(call.x.dtype) / 8;
  if (copies_bytes) {
    // A token is read from memory once, and its further copies come from L1.
    for_rows(call.row_of.shape[0], call.row_of.shape[1] * call.x.width(), [&](int64_t token) {
      for (int64_t k = 0; k < call.row_of.shape[1]; ++k) {
        const int64_t row = index_of(call.row_of, token, k);
        if (row < 0) continue;
        std::byte* out = has_capacity ? call.rows.address(row / capacity, row % capacity) : call.rows.address(row);
        std::memcpy(out, call.x.address(token), bytes);
      }
    });
    if (!has_capacity && sorted.start(experts) >= rows) return;  // No row is spare.
  }
  for_row_runs(rows, call.x.width(), [&](Interval run) {
    int64_t expert = 0;
    for (int64_t row = run.begin; row < run.end; ++row) {
      while (expert + 1 < experts && first_row(expert + 1) <= row) ++expert;
      const int64_t slot = row - first_row(expert);
      const auto pairs = expert < experts ? sorted[expert] : std::span<const SortedPairs::RoutedPair>();
      const int64_t outer = has_capacity ? expert : row;
      const int64_t inner = has_capacity ? slot : 0;
      if (slot >= std::ssize(pairs)) {
        row_of(call.rows, outer, inner).fill(0);
        row_of(call.scales, outer, inner).fill(0);
      } else if (!copies_bytes) {
        const float scale =
            write_routed_row(call, row_of(call.x, pairs[slot].token), expert, row_of(call.rows, outer, inner));
        row_of(call.scales, outer, inner).fill(scale);
      }
    }
  });
}

void moe_unpermute(const ops::MoeUnpermute& call) {
  const int64_t pairs = call.row_of.shape[1];
  const int64_t row_bytes = call.rows.strides[0] * bit_width(call.rows.dtype) / 8;
  for_row_runs(call.out.shape[0], pairs * call.out.width(), [&, first = row_of(call.rows)](Interval tokens) {
    const auto routed_row = [&](int64_t token, int64_t k) {
      const int64_t index = first ? index_of(call.row_of, token, k) : -1;
      return index >= 0 ? StridedRow{first.data + index * row_bytes, first.dtype, first.stride, first.size}
                        : StridedRow{};
    };
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      RowSum sum(call.out.width());
      if (call.skip1) sum.add(row_of(call.skip1, token));
      if (call.skip2) sum.add(row_of(call.skip2, token));
      Floats weights = splat(1.0F);
      for (int64_t k = 0; k < pairs; ++k) {
        if (token + 1 < tokens.end) routed_row(token + 1, k).prefetch_start();
        if (call.weights && k % kLanes == 0) weights = row_of(call.weights, token).load(k);
        sum.add(routed_row(token, k), weights[k % kLanes]);
        if (call.bias) sum.add(indexed_row(call.bias, call.expert_ids, token, k), weights[k % kLanes]);
      }
      sum.write(row_of(call.out, token));
    }
  });
}

void sum_rows(const SumRowsArgs& args) {
  const int64_t width = args.out.width();
  const int64_t pairs = std::ssize(args.rows) / std::max<int64_t>(args.out.shape[0], 1);
  for_rows(args.out.shape[0], pairs * width, [&](int64_t token) {
    RowSum sum(width);
    sum.add(row_of(args.skip, token));
    for (int64_t k = 0; k < pairs; ++k) {
      const StridedRow row{const_cast<std::byte*>(args.rows[token * pairs + k]), args.dtype, 1, width};
      sum.add(row, args.weights ? row_of(args.weights, token)[k] : 1);
    }
    sum.write(row_of(args.out, token));
  });
}

void moe_unpermute_backward(const ops::MoeUnpermute& call, const ops::MoeUnpermuteGradients& gradients) {
  gather_gradients(call, gradients.dout, call.row_of, gradients.drows);
  gather_gradients(call, gradients.dout, call.expert_ids, gradients.dbias);
  if (!gradients.dweights) return;
  const int64_t pairs = call.row_of.shape[1];
  for_rows(call.row_of.shape[0], pairs * gradients.dout.width(), [&](int64_t token) {
    const StridedRow dout = row_of(gradients.dout, token);
    for (int64_t k = 0; k < pairs; ++k) {
      const float product = dot(indexed_row(call.rows, call.row_of, token, k), dout) +
                            dot(indexed_row(call.bias, call.expert_ids, token, k), dout);
      row_of(gradients.dweights, token).slice(k, 1).fill(product);
    }
  });
}

void sum_groups(const TensorView& x, std::span<const Interval> groups, const TensorView& out) {
  constexpr int64_t kColumns = 512;
  const int64_t parts = ceil_div(out.width(), kColumns);
  parallel_for(std::ssize(groups) * parts, [&](int64_t task) {
    const Interval columns = share(out.width(), parts, task % parts);
    const Interval rows = groups[task / parts];
    RowSum sum(columns.size());
    for (int64_t row = rows.begin; row < rows.end; ++row) sum.add(row_of(x, row).slice(columns.begin, columns.size()));
    sum.write(row_of(out, task / parts).slice(columns.begin, columns.size()));
  });
}

void expert_ends(const TensorView& sorted_ids, const TensorView& ends) {
  int64_t end = 0;
  for (int64_t expert = 0; expert < ends.shape[0]; ++expert) {
    while (end < sorted_ids.shape[0] && index_of(sorted_ids, end) <= expert) ++end;
    set_index(ends, expert, 0, end);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
