// The gradients of `moe_unpermute`. Many pairs may name one row, so the pairs are sorted by row, and each row then sums
// its own in a fixed order.

#include "plait/backend/cuda/kernels/moe/counting_sort.h"
#include "plait/backend/cuda/kernels/moe/kernels.h"
#include "plait/backend/cuda/kernels/moe/row_pieces.h"
#include "plait/backend/cuda/kernels/tables/sort_positions.h"

namespace plait::cuda {
namespace {

/// The pairs that name row r of a table are those from `starts[r]` to below `starts[r + 1]`.
struct PairsByRow {
  const uint32_t* pairs;
  const int* starts;
};

PairsByRow sort_pairs_by_row(const PairIndices& indices, int64_t rows) {
  // The keys must be below their number, so there may be more of them than pairs. A key of 0 names no row.
  const int64_t count = std::max<int64_t>(indices.count(), rows + 1);
  auto* keys = scratch<uint32_t>(ScratchArea::first, 5 * count + PositionSortScratch::kCounts);
  for_elements(1, count, [=] PLAIT_LAMBDA(int64_t, int64_t i) {
    keys[i] = i < indices.count() ? index_below(indices[static_cast<int>(i)].index(), rows) + 1 : 0;
  });
  const auto part = [&](int index) { return keys + index * count; };
  const KeyedPositions sorted = sort_positions(keys, count, {{{{part(1), part(2)}, {part(3), part(4)}}}, part(5)});
  int* starts = scratch<int>(ScratchArea::second, rows + 1);
  for_elements(1, rows + 1, [=] PLAIT_LAMBDA(int64_t, int64_t row) {
    starts[row] = static_cast<int>(count_up_to(row, count, [&](int64_t i) { return int64_t{sorted.keys[i]}; }));
  });
  return {sorted.positions, starts};
}

/// out[r] = Σ weight·dout[token], over the pairs that name r.
template <class Piece>
void sum_pairs_by_row(const TensorView& names, const View& weights, const View& dout, const TensorView& table) {
  if (table.size() == 0) return;
  const PairIndices indices(names);
  const PairsByRow sorted = sort_pairs_by_row(indices, table.shape[0]);
  const View out(table);
  for_pieces<Piece>(table.shape[0], table.width(), [=] PLAIT_LAMBDA(int64_t row, int64_t column) {
    typename Piece::Floats sums{};
    PLAIT_NO_UNROLL
    for (int i = sorted.starts[row]; i < sorted.starts[row + 1]; ++i) {
      const auto pair = static_cast<int>(sorted.pairs[i]);
      const int token = indices.token_of(pair);
      add_weighted(sums, weights ? weights(token, indices.k_of(pair)) : 1.0F, Piece::load(dout(token, column)));
    }
    Piece::store(out(row, column), sums);
  });
}

/// A warp for each pair: dweights = (its row + its bias)·dout[token].
template <class Piece>
struct PairWeightGradientKernel {
  static constexpr int kThreads = 128;

  /// This lane's share of table[row]·dout[token].
  PLAIT_DEVICE float dot(const View& table, int64_t row, int token) const {
    float sum = 0;
    for (int64_t column = thread_index() % kWarp * Piece::kSize; row >= 0 && column < width;
         column += kWarp * Piece::kSize) {
      const auto own = Piece::fetch(table(row, column));
      const auto b = Piece::load(dout(token, column));
      const auto a = Piece::widen(own, table.dtype);
      PLAIT_UNROLL
      for (int i = 0; i < Piece::kSize; ++i) sum += a[i] * b[i];
    }
    return sum;
  }

  PLAIT_DEVICE void operator()() const {
    const int pair = block_index() * (kThreads / kWarp) + thread_index() / kWarp;
    if (pair >= row_of.count()) return;
    const int token = row_of.token_of(pair);
    const int k = row_of.k_of(pair);
    float sum = dot(rows, index_below(row_of[pair].index(), row_count), token);
    if (bias) sum += dot(bias, index_below(expert_ids(token, k).index(), experts), token);
    sum = warp_reduce(sum, Plus());
    if (thread_index() % kWarp == 0) dweights(token, k).set(sum);
  }

  PairIndices row_of;
  View rows;
  View bias;
  View expert_ids;
  View dout;
  View dweights;
  int64_t row_count;
  int64_t experts;
  int64_t width;
};

}  // namespace

void moe_unpermute_backward(const ops::MoeUnpermute& call, const ops::MoeUnpermuteGradients& gradients) {
  const TensorView& dout = gradients.dout;
  visit_row_piece({call.rows, call.bias, dout, gradients.drows, gradients.dbias}, [&]<class Piece>(Piece) {
    sum_pairs_by_row<Piece>(call.row_of, call.weights, dout, gradients.drows);
    sum_pairs_by_row<Piece>(call.expert_ids, call.weights, dout, gradients.dbias);
    using Kernel = PairWeightGradientKernel<Piece>;
    launch(ceil_div(gradients.dweights.size(), Kernel::kThreads / kWarp),
           Kernel{PairIndices(call.row_of), call.rows, call.bias, call.expert_ids, dout, gradients.dweights,
                  call.rows.shape[0], call.bias.shape[0], dout.width()});
  });
}

}  // namespace plait::cuda
