// Attention's forward pass on tensor cores. A block's rows are pairs of a query and a head that share one KV head.

#include "plait/backend/cuda/kernels/attention/tensor_tiles.h"

namespace plait::cuda {
namespace {

/// The softmax of a warp's rows so far. A score is `unit` times what the tiles hold, which saves a multiplication.
template <class Scores>
struct RunningSoftmax {
  using ByOwnRow = typename Scores::ByOwnRow;

  PLAIT_DEVICE explicit RunningSoftmax(float unit) : to_power(unit * kScoreToPowerOf2), slack(8 / to_power) {
    PLAIT_UNROLL
    for (float& peak : peaks) peak = -kInfinity;
  }

  /// A row's peak moves only if a weight would otherwise pass 2⁸, so few tiles have to rescale the sums.
  template <class Sums>
  PLAIT_DEVICE void raise_peaks(Scores& scores, Sums& sums) {
    ByOwnRow highest = peaks;
    scores.each([&](float score, int r, int) { highest[r] = fmaxf(highest[r], score); });
    bool passes = false;
    PLAIT_UNROLL
    for (int r = 0; r < Scores::kOwnRows; ++r) passes |= highest[r] > peaks[r] + slack;
    if (ballot(passes) == 0) return;
    ByOwnRow factors;
    PLAIT_UNROLL
    for (int r = 0; r < Scores::kOwnRows; ++r) {
      highest[r] = fmaxf(highest[r], shuffle_xor(highest[r], 1));
      highest[r] = fmaxf(highest[r], shuffle_xor(highest[r], 2));
      const float peak = highest[r] > peaks[r] + slack ? highest[r] : peaks[r];
      factors[r] = peaks[r] == -kInfinity ? 1 : fast_exp2((peaks[r] - peak) * to_power);
      peaks[r] = peak;
      exp_sums[r] *= factors[r];
    }
    sums.each([&](float& sum, int r, int) { sum *= factors[r]; });
  }

  /// The offsets for `weight`. That of a large peak would be too coarse, so such a peak is subtracted from the scores.
  PLAIT_DEVICE ByOwnRow offsets_for(Scores& scores) const {
    ByOwnRow offsets;
    ByOwnRow subtracted;
    bool any_large = false;
    PLAIT_UNROLL
    for (int r = 0; r < Scores::kOwnRows; ++r) {
      const float offset = -base_for(peaks[r]) * to_power;
      const bool large = fabsf(offset) > 256;
      offsets[r] = large ? 0 : offset;
      subtracted[r] = large ? peaks[r] : 0;
      any_large |= large;
    }
    if (ballot(any_large) != 0) scores.each([&](float& score, int r, int) { score -= subtracted[r]; });
    return offsets;
  }

  PLAIT_DEVICE float take_weight(float score, int r, const ByOwnRow& offsets) {
    const float weight = fast_exp2(fmaf(score, to_power, offsets[r]));
    exp_sums[r] += weight;
    return weight;
  }

  float to_power;
  float slack;
  ByOwnRow peaks;
  ByOwnRow exp_sums{};  // Over this lane's columns.
};

template <int kChannels, int kWarpRows, int kKeys>
struct TiledAttentionKernel : AttentionProblem {
  static constexpr int kThreads = kAttentionThreads;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kRows = kAttentionWarps * kWarpRows;

  using KeyTile = OperandTile<kKeys, kChannels>;
  using Scores = WarpSums<kWarpRows, kKeys>;
  using Sums = WarpSums<kWarpRows, kChannels>;
  using Softmax = RunningSoftmax<Scores>;
  using Bits = typename Scores::Bits;

  /// What the block works on. It is in shared memory to spare the registers.
  struct Task {
    AttendingSequence seq;
    int kv_head;
    int split;
    int first_row;
  };

  struct Tiles {
    OperandTile<kRows, kChannels> queries;
    std::array<KeyTile, 2> keys;
    std::array<KeyTile, 2> values;
  };

  struct SharedMemory {
    union {
      Tiles tiles;
      std::array<typename Sums::Staging, kAttentionWarps> staging;
    };
    Task task;
    std::array<DropoutDraws, kThreads> draws;
  };

  struct Query {
    int head;
    int i;
  };

  TiledAttentionKernel(const AttentionProblem& problem)
      : AttentionProblem(problem),
        order(order_of(problem)),
        kind(score_kind_of(problem)),
        unit(kind == ScoreKind::general  ? 1
             : kind == ScoreKind::capped ? rules.softcap
                                         : rules.scale),
        copies_keys(k.has_only_vectors() && v.has_only_vectors() && !k_tail && !v_tail),
        result(out, 4, v.width),
        heads_in_split(static_cast<int>(out_split_stride / std::max<int64_t>(v.width, 1))) {}

  static BlockOrder order_of(const AttentionProblem& problem) {
    return {problem.sequences * problem.splits * (problem.heads / problem.group),
            ceil_div(problem.most_places * problem.group, kRows), problem.most_places * KeyTile::kPairBytes};
  }

  static PLAIT_DEVICE int first_warp_row() { return warp_in_block() * kWarpRows; }
  static PLAIT_DEVICE int own_row() { return first_warp_row() + lane_in_warp() % kWarpRows; }

  PLAIT_DEVICE Query query_at(const Task& task, int row) const {
    const unsigned pair = task.first_row + row;
    const auto sharing = static_cast<unsigned>(group);
    return {static_cast<int>(task.kv_head * sharing + pair % sharing),
            static_cast<int>(task.seq.query_places.begin - task.seq.first_query + pair / sharing)};
  }

  PLAIT_DEVICE void fetch_queries(Tiles& tiles, const Task& task) const {
    const auto row_at = [&](int row) {
      const Query at = query_at(task, row);
      return query_row(q, task.seq, at.head, at.i);
    };
    if (!q.has_only_vectors()) return tiles.queries.gather(k.dtype, row_at);
    const OperandRow own = row_at(own_row());
    if (q.dtype == DType::f32) return tiles.queries.narrow(own.address_in<float>(q), q.width, k.dtype);
    tiles.queries.copy(own.address_in<uint16_t>(q), q.width);
  }

  PLAIT_DEVICE void fetch_keys(SharedMemory& shared, int stage, int first, int end) const {
    const Task& task = shared.task;
    if (copies_keys) {
      const int j = first + KeyTile::located_row();
      const OperandRow own = j < end ? stored_row(k, task.seq, task.kv_head, j) : OperandRow{};
      shared.tiles.keys[stage].copy(own.address_in<uint16_t>(k), k.width);
      return shared.tiles.values[stage].copy(own.address_in<uint16_t>(v), v.width);
    }
    PLAIT_NO_UNROLL
    for (int part = 0; part < 2; ++part) {
      (part == 0 ? shared.tiles.keys : shared.tiles.values)[stage].gather(k.dtype, [&](int row) {
        if (first + row >= end) return OperandRow{};
        return key_row(part == 0 ? k : v, part == 0 ? k_tail : v_tail, task.seq, task.kv_head, first + row);
      });
    }
  }

  /// Those of this lane's `keys` for which a boolean tensor is true.
  PLAIT_DEVICE Bits where(const View& tensor, Bits keys, const Task& task, int first) const {
    const Query own = query_at(task, own_row());
    return true_among<kKeys>(keys, &tensor(task.seq.index, own.head, own.i, first).template as<uint8_t>(),
                             tensor.strides[3]);
  }

  PLAIT_DEVICE Bits kept_keys(const SharedMemory& shared, Bits shown, int first) const {
    if (dropout.mask) return where(dropout.mask, shown, shared.task, first);
    const DropoutDraws draws = shared.draws[thread_index()];
    return bits_where<kKeys>([&](int key) { return is_drawn(draws, first + key); });
  }

  /// Turns products into scores, in `unit`s, or into HSTU's weights.
  PLAIT_DEVICE void apply_rules(Scores& x, Bits shown, const Task& task, int first) const {
    if (kind == ScoreKind::capped) {
      const float to_powers = 2 * kScoreToPowerOf2 * fast_divide(rules.scale, rules.softcap);
      x.each([&](float& product, int, int) { product = tanh_of_powers(product * to_powers); });
    } else if (kind == ScoreKind::general) {
      typename Scores::Indexable entries;
      x.copy_to(entries);
      Scores::loop_over(shown, [&](int r) {
        return [&, r, at = query_at(task, first_warp_row() + Scores::row_of(r))](int c) {
          entries[r][c] = score_or_weight(task.seq, at.head, at.i, first + Scores::column_of(c), entries[r][c]);
        };
      });
      x.copy_from(entries);
    }
    if (ballot(shown != lowest_bits<kKeys>(kKeys)) == 0) return;
    const float hidden = hstu ? 0 : -kInfinity;
    Scores::each_except(shown, [&](int r, int c) { x(r, c) = hidden; });
  }

  /// A weight of 0 cannot hide a value that is NaN or infinite. With `careful`, such values are added directly to the
  /// rows that see them, and zeroed in the tile.
  PLAIT_DEVICE void sum_values(Sums& sums, Softmax& softmax, SharedMemory& shared, SeenColumns seen, int begin, int end,
                               bool careful) const {
    const Task& task = shared.task;
    // The first round only fetches.
    for (int first = begin - kKeys, stage = 1; first < end; first += kKeys, stage ^= 1) {
      if (first >= begin) {
        await_copies();
        sync_block();
      }
      if (first + kKeys < end) fetch_keys(shared, stage ^ 1, first + kKeys, end);
      if (first < begin) continue;
      KeyTile& values = shared.tiles.values[stage];
      Bits shown = seen.bits<kKeys>(first);
      if (rules.mask) shown = where(rules.mask, shown, task, first);
      if (careful) {
        const Query own = query_at(task, own_row());
        sums.add_non_finite(values, k.dtype, [&](int key) {
          return (shown >> key & 1) != 0 && !is_cancelled(task.seq.index, own.head, own.i, first + key);
        });
        values.zero_non_finite(k.dtype);
      }
      if (ballot(shown != 0) == 0) continue;

      Scores x;
      visit_half_type(k.dtype, [&]<class T>(T) {
        x.template add_products<T>(shared.tiles.queries, first_warp_row(), shared.tiles.keys[stage]);
      });
      apply_rules(x, shown, task, first);
      if (!hstu) {
        softmax.raise_peaks(x, sums);
        const auto offsets = softmax.offsets_for(x);
        if (dropout) {
          Scores::each_except(kept_keys(shared, shown, first), [&](int r, int c) {
            softmax.take_weight(x(r, c), r, offsets);
            x(r, c) = -kInfinity;
          });
        }
        x.each([&](float& score, int r, int) { score = softmax.take_weight(score, r, offsets); });
      }
      visit_half_type(k.dtype, [&]<class T>(T) { sums.template add_weighted<T>(x, values); });
    }
  }

  /// Writes the lse of this lane's row, and says how to write its sums.
  PLAIT_DEVICE WrittenRow finish_row(Softmax& softmax, const Task& task) const {
    const Query own = query_at(task, own_row());
    const int64_t place = task.seq.first_query + own.i;
    WrittenRow row{place < task.seq.query_places.end ? place : WrittenRow::kNowhere,
                   own.head + task.split * heads_in_split, gain};
    if (hstu) return row;
    PLAIT_UNROLL
    for (float& exp_sum : softmax.exp_sums) {
      exp_sum += shuffle_xor(exp_sum, 1);
      exp_sum += shuffle_xor(exp_sum, 2);
    }
    const float key_peak = Scores::by_lane(softmax.peaks) * unit;
    const float sink_score = sink(task.seq, place, own.head, task.split);
    const float peak = fmaxf(key_peak, sink_score);
    const float rescale = expf(key_peak - base_for(peak));
    const float exp_sum = rescale * Scores::by_lane(softmax.exp_sums) + expf(sink_score - base_for(peak));
    if (lane_in_warp() < kWarpRows && row.place != WrittenRow::kNowhere)
      write_lse(task.split, task.seq.index, place, own.head, peak, exp_sum);
    row.factor *= exp_sum == 0 ? 0 : rescale / exp_sum;
    return row;
  }

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    const auto [all_head, tile] = order.of(block_index());
    const int kv_heads = static_cast<int>(heads) / static_cast<int>(group);
    const int parts = static_cast<int>(splits);
    // Later queries see more keys.
    const Task task{sequence(all_head / kv_heads / parts), all_head % kv_heads, all_head / kv_heads % parts,
                    (order.tiles - 1 - tile) * kRows};
    if (task.first_row >= task.seq.query_places.size() * group) return;
    if (thread_index() == 0) shared.task = task;
    fetch_queries(shared.tiles, task);
    const Query own = query_at(task, own_row());
    if (dropout) shared.draws[thread_index()] = draws_of(task.seq, own.head, own.i);
    const SeenColumns seen = task.seq.keys_of(own.i);
    Interval keys = seen.joined([](int value) { return block_reduce<kThreads>(value, Max()); });
    if (splits > 1) keys = split_of(keys, task.split, kKeys);

    Sums sums;
    Softmax softmax(unit);
    for (bool careful = false;; careful = true) {
      sum_values(sums, softmax, shared, seen, static_cast<int>(keys.begin), static_cast<int>(keys.end), careful);
      await_copies();
      if (block_reduce<kThreads>(sums.is_finite() || careful ? 0 : 1, Max()) == 0) break;
      sums = {};
      softmax = Softmax(unit);
    }
    sums.write(shared.staging[warp_in_block()], result, shared.task.seq.index, finish_row(softmax, shared.task));
  }

  BlockOrder order;
  ScoreKind kind;
  float unit;
  bool copies_keys;
  AttentionOperand result;
  int heads_in_split;  // The splits' results are contiguous, so each follows the last as further heads would.
};

template <class Kernel>
AttentionKernel tiled_kernel(const AttentionProblem& problem) {
  return {[](const AttentionProblem& split) { launch(Kernel::order_of(split).blocks, Kernel(split)); },
          Kernel::order_of(problem).blocks};
}

}  // namespace

// A warp has as many rows as its registers can sum, and a tile as many keys as leave room for two blocks on an H100.
AttentionKernel tiled_attention(const AttentionProblem& problem) {
  if (widest_head(problem) <= 64) return tiled_kernel<TiledAttentionKernel<64, 32, 64>>(problem);
  if (widest_head(problem) <= 128) return tiled_kernel<TiledAttentionKernel<128, 32, 64>>(problem);
  return tiled_kernel<TiledAttentionKernel<kTiledChannels, 16, 32>>(problem);
}

}  // namespace plait::cuda
