// dQ, dK and dV on tensor cores. For dQ, a block's rows are queries of one head. For dK and dV they are keys, so the
// scores are transposed, and the columns are the queries of each head in the group.

#include "plait/backend/cuda/kernels/attention/gradients.h"
#include "plait/backend/cuda/kernels/attention/tensor_tiles.h"

namespace plait::cuda {
namespace {

enum class Differentiated : uint8_t { queries, keys, values, keys_and_values };

template <int kChannels, Differentiated kWanted, int kWarpRows, int kColumns>
struct TiledGradientKernel : GradientProblem {
  static constexpr int kThreads = kAttentionThreads;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kRows = kAttentionWarps * kWarpRows;
  static constexpr bool kRowsAreKeys = kWanted != Differentiated::queries;
  static constexpr bool kSumsDscores = kWanted != Differentiated::values;
  static constexpr bool kSumsWeights = kRowsAreKeys && kWanted != Differentiated::keys;

  using ColumnTile = OperandTile<kColumns, kChannels>;
  using Scores = WarpSums<kWarpRows, kColumns>;
  using Sums = WarpSums<kWarpRows, kChannels>;
  using QuickTerms = QueryTerms::Quick;
  using Bits = typename Scores::Bits;

  struct Task {
    AttendingSequence seq;
    int head;  // Of the rows' gradient.
    int kv_head;
    int first_head;  // The heads of the pairs' queries.
    int end_head;
    int first_row;
    int rows;  // Those that have a place, padding included.
  };

  /// The first operand of a token is q or k, and the second dO or v.
  struct Tiles {
    std::array<OperandTile<kRows, kChannels>, kSumsDscores ? 2 : 1> rows;
    std::array<std::array<ColumnTile, 2>, 2> columns;  // [stage][operand]
  };

  struct SharedMemory {
    union {
      Tiles tiles;
      std::array<typename Sums::Staging, kAttentionWarps> staging;
    };
    alignas(sizeof(Quad)) std::array<QuickTerms, kRowsAreKeys ? 2 * kColumns : kRows> terms;  // Of each stage.
    Task task;
  };

  /// Where a tile of columns starts, and the head of its pairs' queries.
  struct Columns {
    int first;
    int head;
  };

  struct Pair {
    int i;
    int j;
  };

  TiledGradientKernel(const GradientProblem& problem, int64_t group_parts)
      : GradientProblem(problem),
        parts(static_cast<int>(group_parts)),
        order(sequences * heads / group * parts, ceil_div(kRowsAreKeys ? most_key_places : most_places, kRows),
              (kRowsAreKeys ? most_places * group / parts : most_key_places / group) * ColumnTile::kPairBytes),
        kind(score_kind_of(problem)),
        to_power(kScoreToPowerOf2 * (kind == ScoreKind::capped ? rules.softcap : rules.scale)),
        copies(q.has_only_vectors() && k.has_only_vectors() && v.has_only_vectors() && dout.has_only_vectors() &&
               dout.dtype == q.dtype) {}

  static PLAIT_DEVICE int first_warp_row() { return warp_in_block() * kWarpRows; }
  static PLAIT_DEVICE int own_row() { return first_warp_row() + lane_in_warp() % kWarpRows; }

  static PLAIT_DEVICE Pair pair_at(const Task& task, int row, int column) {
    return kRowsAreKeys ? Pair{column, task.first_row + row} : Pair{task.first_row + row, column};
  }

  /// Starts to fetch the operands of the queries or keys from `first` on.
  template <bool kOfKeys, class Tile, size_t kOperands>
  PLAIT_DEVICE void fetch(std::array<Tile, kOperands>& tiles, const AttendingSequence& seq, int head, int first) const {
    const auto operand = [&](int n) -> const AttentionOperand& {
      return n == 0 ? (kOfKeys ? k : q) : kOfKeys ? v : dout;
    };
    const auto rows_of = [&](int n) {
      return [&, n](int row) {
        return kOfKeys ? dense_key_row(operand(n), seq, head, first + row)
                       : query_row(operand(n), seq, head, first + row);
      };
    };
    if (copies) {
      PLAIT_UNROLL
      for (int n = 0; n < static_cast<int>(kOperands); ++n)
        tiles[n].copy(rows_of(0)(Tile::located_row()).template address_in<uint16_t>(operand(n)), operand(n).width);
    } else {
      PLAIT_NO_UNROLL
      for (int n = 0; n < static_cast<int>(kOperands); ++n) tiles[n].gather(k.dtype, rows_of(n));
    }
  }

  /// Starts to fetch the terms of `count` queries.
  PLAIT_DEVICE void fetch_terms(QuickTerms* target, int count, const AttendingSequence& seq, int head,
                                int first) const {
    const int i = first + thread_index();
    if (!hstu && thread_index() < count)
      start_words_copy(target + thread_index(), terms_of(seq, head) + i, seq.has_query(i));
  }

  /// Those of this lane's `columns` for which a boolean tensor is true.
  PLAIT_DEVICE Bits where(const View& tensor, Bits columns, const Task& task, Columns at) const {
    const auto [i, j] = pair_at(task, own_row(), at.first);
    return true_among<kColumns>(columns, &tensor(task.seq.index, at.head, i, j).template as<uint8_t>(),
                                tensor.strides[kRowsAreKeys ? 2 : 3]);
  }

  PLAIT_DEVICE Bits kept_columns(Bits shown, const Task& task, Columns at) const {
    if (dropout.mask) return where(dropout.mask, shown, task, at);
    const QueryTerms* queries = terms_of(task.seq, at.head);
    const int last = static_cast<int>(task.seq.queries) - 1;
    return bits_where<kColumns>([&](int column) {
      const Pair pair = pair_at(task, own_row(), at.first + column);
      return is_drawn(queries[std::clamp(pair.i, 0, last)].draws, pair.j);
    });
  }

  /// Turns q·k into P, and dO·v into dS. Entries that are not shown become anything.
  PLAIT_DEVICE void apply_rules(Scores& x, Scores& dx, Bits shown, const SharedMemory& shared, int stage,
                                Columns at) const {
    const QuickTerms* own = &shared.terms[kRowsAreKeys ? stage * kColumns : first_warp_row()];
    const auto terms_at = [&](int r, int c) { return own[kRowsAreKeys ? Scores::column_of(c) : Scores::row_of(r)]; };
    if (kind == ScoreKind::scaled) {
      x.each([&](float& entry, int r, int c) {
        const QuickTerms query = terms_at(r, c);
        entry = fast_exp2(fmaf(entry, to_power, query.offset));
        dx(r, c) = entry * (dx(r, c) - query.delta);
      });
    } else if (kind == ScoreKind::capped) {
      const float to_powers = 2 * kScoreToPowerOf2 * fast_divide(rules.scale, rules.softcap);
      x.each([&](float& entry, int r, int c) {
        const QuickTerms query = terms_at(r, c);
        const float cap_share = tanh_of_powers(entry * to_powers);
        entry = fast_exp2(fmaf(cap_share, to_power, query.offset));
        dx(r, c) = entry * (dx(r, c) - query.delta) * (1 - cap_share * cap_share);
      });
    } else {
      const Task& task = shared.task;
      typename Scores::Indexable entries;
      typename Scores::Indexable dentries;
      x.copy_to(entries);
      if constexpr (kSumsDscores) dx.copy_to(dentries);
      Scores::loop_over(shown, [&](int r) {
        return [&, r](int c) {
          const Pair pair = pair_at(task, first_warp_row() + Scores::row_of(r), at.first + Scores::column_of(c));
          const PairGradient gradient =
              differentiate(task.seq, at.head, pair.i, pair.j, entries[r][c], kSumsDscores ? dentries[r][c] : 0);
          if constexpr (kSumsWeights) entries[r][c] = gradient.weight;
          if constexpr (kSumsDscores) dentries[r][c] = gradient.dscore;
        };
      });
      if constexpr (kSumsWeights) x.copy_from(entries);
      if constexpr (kSumsDscores) dx.copy_from(dentries);
    }
  }

  /// All blocks of keys start with the last queries, so that they read the same tiles at about the same time.
  PLAIT_DEVICE Columns after(Columns at, const Task& task) const {
    if constexpr (!kRowsAreKeys) return {at.first + kColumns, at.head};
    return at.head + 1 < task.end_head ? Columns{at.first, at.head + 1} : Columns{at.first - kColumns, task.first_head};
  }

  /// A weight of 0 cannot hide NaN or infinity, so with `careful`, those are zeroed in the tiles before they are
  /// summed. They reach dQ and dK through dS, and are added directly to the rows of dV that see them.
  PLAIT_DEVICE void sum_columns(Sums& of_dscores, Sums& of_weights, SharedMemory& shared, SeenColumns seen,
                                Columns next, int count, bool careful) const {
    const Task& task = shared.task;
    Columns at{};
    // The first round only fetches.
    for (int tile = -1; tile < count; ++tile) {
      const int stage = tile & 1;
      if (tile >= 0) {
        at = next;
        next = after(at, task);
        await_copies();
        sync_block();
      }
      if (tile + 1 < count) {
        fetch<!kRowsAreKeys>(shared.tiles.columns[stage ^ 1], task.seq, kRowsAreKeys ? next.head : task.kv_head,
                             next.first);
        if (kRowsAreKeys) fetch_terms(&shared.terms[(stage ^ 1) * kColumns], kColumns, task.seq, next.head, next.first);
      }
      if (tile < 0) continue;
      ColumnTile& first_operand = shared.tiles.columns[stage][0];
      ColumnTile& second_operand = shared.tiles.columns[stage][1];
      Bits shown = seen.bits<kColumns>(at.first);
      if (rules.mask) shown = where(rules.mask, shown, task, at);
      if (!careful && ballot(shown != 0) == 0) continue;
      if (kSumsWeights && careful) {
        of_weights.add_non_finite(second_operand, k.dtype, [&](int column) {
          const Pair pair = pair_at(task, own_row(), at.first + column);
          return (shown >> column & 1) != 0 && !is_cancelled(task.seq.index, at.head, pair.i, pair.j);
        });
      }
      const Bits kept = dropout ? kept_columns(shown, task, at) : 0;

      Scores x;
      Scores dx;
      visit_half_type(k.dtype, [&]<class T>(T) {
        x.template add_products<T>(shared.tiles.rows.front(), first_warp_row(), first_operand);
        if (kSumsDscores) dx.template add_products<T>(shared.tiles.rows.back(), first_warp_row(), second_operand);
      });
      if (kSumsDscores && dropout) Scores::each_except(kept, [&](int r, int c) { dx(r, c) = 0; });
      apply_rules(x, dx, shown, shared, stage, at);
      if (kSumsWeights && dropout) Scores::each_except(kept, [&](int r, int c) { x(r, c) = 0; });
      if (ballot(shown != lowest_bits<kColumns>(kColumns)) != 0)
        Scores::each_except(shown, [&](int r, int c) { x(r, c) = dx(r, c) = 0; });
      if (careful) {
        if constexpr (kSumsDscores) first_operand.zero_non_finite(k.dtype);
        if constexpr (kSumsWeights) second_operand.zero_non_finite(k.dtype);
      }
      visit_half_type(k.dtype, [&]<class T>(T) {
        if (kSumsWeights) of_weights.template add_weighted<T>(x, second_operand);
        if (kSumsDscores) of_dscores.template add_weighted<T>(dx, first_operand);
      });
    }
  }

  PLAIT_DEVICE void write_rows(Sums& sums, const AttentionOperand& gradient, float factor, SharedMemory& shared) const {
    const Task& task = shared.task;
    const int64_t place = (kRowsAreKeys ? task.seq.first_key : task.seq.first_query) + task.first_row + own_row();
    sums.write(shared.staging[warp_in_block()], gradient, task.seq.index,
               {own_row() < task.rows ? place : WrittenRow::kNowhere, task.head, factor});
  }

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    const auto [all_head, tile] = order.of(block_index());
    const int sharing = static_cast<int>(group);
    const int own_heads = static_cast<int>(heads) / sharing * parts;
    const int head = all_head % own_heads;
    const AttendingSequence seq = sequence(all_head / own_heads);
    const Interval places = kRowsAreKeys ? strided_sequence(seq.index).key_places : seq.query_places;
    // Earlier keys and later queries have more pairs.
    const int64_t first_place = places.begin + (kRowsAreKeys ? tile : order.tiles - 1 - tile) * kRows;
    if (first_place >= places.end) return;
    const Task task{seq,
                    head,
                    head / parts,
                    head * sharing / parts,
                    (head + 1) * sharing / parts,
                    static_cast<int>(first_place - (kRowsAreKeys ? seq.first_key : seq.first_query)),
                    static_cast<int>(places.end - first_place)};
    if (thread_index() == 0) shared.task = task;
    fetch<kRowsAreKeys>(shared.tiles.rows, seq, kRowsAreKeys ? task.kv_head : head, task.first_row);
    if (!kRowsAreKeys) fetch_terms(shared.terms.data(), kRows, seq, head, task.first_row);
    const int own = task.first_row + own_row();
    const SeenColumns seen = kRowsAreKeys ? seq.queries_of(own) : seq.keys_of(own);
    const Interval columns = seen.joined([](int value) { return block_reduce<kThreads>(value, Max()); });
    const int64_t tiles = ceil_div(columns.size(), kColumns);
    const Columns start{static_cast<int>(columns.begin + (kRowsAreKeys ? (tiles - 1) * kColumns : 0)), task.first_head};

    Sums of_dscores;
    Sums of_weights;
    for (bool careful = false;; careful = true) {
      sum_columns(of_dscores, of_weights, shared, seen, start,
                  static_cast<int>(tiles) * (task.end_head - task.first_head), careful);
      await_copies();
      const bool finite = (!kSumsDscores || of_dscores.is_finite()) && (!kSumsWeights || of_weights.is_finite());
      if (block_reduce<kThreads>(finite || careful ? 0 : 1, Max()) == 0) break;
      of_dscores = of_weights = {};
    }
    if constexpr (kSumsDscores) write_rows(of_dscores, kRowsAreKeys ? dk : dq, gain * rules.scale, shared);
    if constexpr (kSumsWeights) write_rows(of_weights, dv, gain, shared);
  }

  int parts;  // Of each group of heads. Each has its own gradient.
  BlockOrder order;
  ScoreKind kind;
  float to_power;
  bool copies;
};

template <class Kernel>
void launch_parts(const GradientProblem& problem, int64_t group_parts) {
  const Kernel kernel(problem, group_parts);
  launch(kernel.order.blocks, kernel);
}

template <int kChannels, int kWarpRows, int kColumns>
void launch_for_queries(const GradientProblem& problem) {
  using Kernel = TiledGradientKernel<kChannels, Differentiated::queries, kWarpRows, kColumns>;
  launch_parts<Kernel>(problem, problem.group);
}

/// Room for the gradient of each part of each group, shaped as `like`, with heads of any `width`.
TensorView gradient_parts(float* memory, const TensorView& like, int64_t parts, int64_t width) {
  TensorView all = TensorView::contiguous(memory, DType::f32,
                                          {like.shape[0], like.shape[1], like.shape[2] * parts, width}, Device::cuda);
  if (like.strides[0] == 0) all.strides[0] = 0;
  return all;
}

void add_gradient_parts(const AttentionOperand& all, int64_t parts, const AttentionOperand& gradient, int64_t tokens,
                        int64_t places, int64_t heads) {
  for_row_vectors(tokens * heads, gradient.width, [=] PLAIT_LAMBDA(int64_t row, int64_t channel) {
    const int64_t b = row / heads / places;
    const int64_t place = row / heads % places;
    const int64_t head = row % heads;
    FloatVector sum{};
    for (int64_t part = 0; part < parts; ++part)
      sum = map_vectors(Plus(), sum, all.load(channel, b, place, head * parts + part));
    gradient.store(sum, channel, b, place, head);
  });
}

/// If there are too few keys to fill the GPU, several blocks share each group of heads, and their sums are added.
template <class... Kernels>
void launch_for_keys(const GradientProblem& problem, const TensorView& dk) {
  // Two blocks may run on each multiprocessor, and with causality, the average block is half as long as the longest.
  constexpr int64_t kBlocksToBalance = 4;
  const int64_t places = dk.shape[1];
  const int64_t kv_heads = dk.shape[2];
  const int64_t tokens = dk.strides[0] == 0 ? places : dk.shape[0] * places;
  const int64_t blocks = ceil_div(tokens, std::max({Kernels::kRows...})) * kv_heads;
  if (blocks == 0) return;
  const int64_t parts = std::min(problem.group, ceil_div(kBlocksToBalance * current_gpu().multiprocessors, blocks));
  if (parts == 1) return (launch_parts<Kernels>(problem, 1), ...);

  const int64_t rows = tokens * kv_heads * parts;
  auto* memory = scratch<float>(ScratchArea::third, rows * (problem.k.width + problem.v.width));
  GradientProblem in_parts = problem;
  in_parts.dk = gradient_parts(memory, dk, parts, problem.k.width);
  in_parts.dv = gradient_parts(memory + rows * problem.k.width, dk, parts, problem.v.width);
  (launch_parts<Kernels>(in_parts, parts), ...);
  add_gradient_parts(in_parts.dk, parts, problem.dk, tokens, places, kv_heads);
  add_gradient_parts(in_parts.dv, parts, problem.dv, tokens, places, kv_heads);
}

}  // namespace

// A warp has as many rows as its registers can sum, and a tile as many columns as leave room for two blocks on an H100.
void tiled_gradients(const GradientProblem& problem, const TensorView& dk) {
  using enum Differentiated;
  if (widest_head(problem) <= 64) {
    launch_for_queries<64, 32, 64>(problem);
    launch_for_keys<TiledGradientKernel<64, keys_and_values, 32, 32>>(problem, dk);
  } else if (widest_head(problem) <= 128) {
    launch_for_queries<128, 32, 32>(problem);
    launch_for_keys<TiledGradientKernel<128, keys_and_values, 16, 48>>(problem, dk);
  } else {
    launch_for_queries<kTiledChannels, 16, 16>(problem);
    launch_for_keys<TiledGradientKernel<kTiledChannels, keys, 16, 16>,
                    TiledGradientKernel<kTiledChannels, values, 16, 32>>(problem, dk);
  }
}

}  // namespace plait::cuda
