// Sending tokens to experts and back.

#include "plait/backend/cuda/kernels/moe/counting_sort.h"
#include "plait/backend/cuda/kernels/moe/kernels.h"
#include "plait/backend/cuda/kernels/moe/row_pieces.h"

namespace plait::cuda {
namespace {

/// Copies a piece of a row's token, or zeros if it has none.
template <class Piece>
struct CopyRoutedToken {
  PLAIT_DEVICE void operator()(int64_t row, int64_t column) const {
    const int token = token_of[row];
    Piece::store(rows(row, column), token < 0 ? typename Piece::Floats{} : Piece::load(x(token, column)));
  }

  View x;
  FlatView rows;
  int* token_of;
};

/// Each expert has a block. One more has the unrouted pairs, and the rows that are left over.
template <class Piece>
struct AssignRowsKernel {
  static constexpr int kThreads = 256;

  PLAIT_DEVICE void operator()() const {
    const int expert = block_index();
    const bool unrouted = expert == experts;
    const auto own_rows = [&](KeyRun run) {
      const int64_t first = capacity >= 0 ? expert * capacity : std::min<int64_t>(run.first, rows);
      const int64_t room = unrouted ? 0 : capacity >= 0 ? capacity : rows - first;
      return Interval{first, first + std::min<int64_t>(run.size, room)};
    };
    const auto key_of = [&](int pair) {
      const int64_t id = index_below(expert_ids[pair].index(), experts);
      return id < 0 ? experts : static_cast<int>(id);
    };
    const KeyRun found = place_own_items<kThreads>(expert_ids.count(), key_of, [&](int pair, KeyRun run, int earlier) {
      const Interval own = own_rows(run);
      row_of[pair].set_index(earlier < own.size() ? own.begin + earlier : -1);
      if (earlier < own.size()) copy.token_of[own.begin + earlier] = expert_ids.token_of(pair);
    });
    const Interval kept = own_rows(found);
    const int64_t end = unrouted ? rows : capacity >= 0 ? kept.begin + capacity : kept.end;
    for (int64_t spare = kept.end + thread_index(); spare < end; spare += kThreads) copy.token_of[spare] = -1;
    if (!unrouted && thread_index() == 0) {
      counts(expert).set_index(kept.size());
      if (offered) offered(expert).set_index(found.size);
    }
    if (copied_width == 0) return;
    sync_block();
    for (int64_t row = kept.begin; row < end; ++row) {
      for (int64_t i = thread_index() * Piece::kSize; i < copied_width; i += kThreads * Piece::kSize) copy(row, i);
    }
  }

  PairIndices expert_ids;
  PairIndices row_of;
  View counts;
  View offered;
  CopyRoutedToken<Piece> copy;
  int experts;
  int64_t rows;
  int64_t capacity;      // -1 for none.
  int64_t copied_width;  // 0 if another kernel copies the tokens.
};

template <class Piece>
struct UnpermutePiece {
  /// This many rows are on their way at once.
  static constexpr int kTogether = Piece::kSize > 1 ? 4 : 1;

  PLAIT_DEVICE float weight_of(int64_t token, int64_t k) const { return weights ? weights(token, k) : 1.0F; }

  PLAIT_DEVICE void add_rows(typename Piece::Floats& sums, const View& table, int64_t height, const View& indices,
                             int64_t token, int64_t column) const {
    PLAIT_NO_UNROLL
    for (int64_t first = 0; first < top_k; first += kTogether) {
      std::array<int64_t, kTogether> found;
      std::array<float, kTogether> factors;
      std::array<typename Piece::Fetched, kTogether> fetched{};
      PLAIT_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const int64_t k = std::min(first + i, top_k - 1);
        found[i] = index_below(indices(token, k).index(), first + i < top_k ? height : 0);
        factors[i] = weight_of(token, k);
      }
      PLAIT_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        if (found[i] >= 0) fetched[i] = Piece::fetch(table(found[i], column));
      }
      PLAIT_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        if (found[i] >= 0) add_weighted(sums, factors[i], Piece::widen(fetched[i], table.dtype));
      }
    }
  }

  PLAIT_DEVICE void operator()(int64_t token, int64_t column) const {
    typename Piece::Floats sums{};
    if (skip1) sums = Piece::load(skip1(token, column));
    if (skip2) add_weighted(sums, 1, Piece::load(skip2(token, column)));
    add_rows(sums, rows, row_count, row_of, token, column);
    if (bias) add_rows(sums, bias, experts, expert_ids, token, column);
    Piece::store(out(token, column), sums);
  }

  View rows;
  View row_of;
  View weights;
  View bias;
  View expert_ids;
  View skip1;
  View skip2;
  View out;
  int64_t row_count;
  int64_t experts;
  int64_t top_k;
};

}  // namespace

void moe_permute(const ops::MoePermute& call) {
  // Up to this many rows take less time to copy than another kernel takes to start.
  constexpr int64_t kFewRows = 32;
  const int64_t experts = call.counts.shape[0];
  const int64_t capacity = call.rows.rank == 3 ? call.rows.shape[1] : -1;
  const int64_t rows = capacity >= 0 ? experts * capacity : call.rows.shape[0];
  const int64_t width = call.x.width();
  visit_row_piece({call.x, call.rows}, [&]<class Piece>(Piece) {
    const CopyRoutedToken<Piece> copy{call.x, call.rows, scratch<int>(ScratchArea::first, rows)};
    launch(experts + 1,
           AssignRowsKernel<Piece>{PairIndices(call.expert_ids), PairIndices(call.row_of), call.counts, call.offered,
                                   copy, static_cast<int>(experts), rows, capacity, rows <= kFewRows ? width : 0});
    if (rows > kFewRows) for_pieces<Piece>(rows, width, copy);
  });
}

void moe_unpermute(const ops::MoeUnpermute& call) {
  visit_row_piece({call.rows, call.bias, call.skip1, call.skip2, call.out}, [&]<class Piece>(Piece) {
    for_pieces<Piece>(
        call.out.shape[0], call.out.width(),
        UnpermutePiece<Piece>{call.rows, call.row_of, call.weights, call.bias, call.expert_ids, call.skip1, call.skip2,
                              call.out, call.rows.shape[0], call.bias.shape[0], call.row_of.width()});
  });
}

void expert_ends(const TensorView& sorted_ids, const TensorView& ends) {
  const View ids(sorted_ids);
  const View out(ends);
  const int64_t count = sorted_ids.size();
  for_elements(ends, [=] PLAIT_LAMBDA(int64_t, int64_t expert) {
    out(expert).set_index(count_up_to(expert, count, [&](int64_t i) { return ids(i).index(); }));
  });
}

}  // namespace plait::cuda
