// Attention's forward pass in f32. A block has some queries of one head, and one split of their keys.

#include "plait/backend/cuda/kernels/attention/float_tiles.h"

namespace plait::cuda {
namespace {

struct FloatAttentionKernel : AttentionProblem {
  static constexpr int kThreads = FloatTiles::kThreads;
  static constexpr int kSide = FloatTiles::kSide;

  struct SharedMemory {
    FloatTiles tiles;
    std::array<DropoutDraws, kSide> draws;
  };

  /// The softmax of one row so far.
  struct Total {
    float max_score;
    float exp_sum;  // Over this lane's keys.
  };

  constexpr int64_t query_tiles() const { return ceil_div(most_places, kSide); }
  constexpr int64_t blocks() const { return sequences * query_tiles() * splits * heads; }

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    FloatTiles& tiles = shared.tiles;
    const int64_t head = block_index() % heads;
    const int64_t split = block_index() / heads % splits;
    const int64_t slot = block_index() / heads / splits;
    const AttendingSequence seq = sequence(slot / query_tiles());
    const int64_t first_place = seq.query_places.begin + (query_tiles() - 1 - slot % query_tiles()) * kSide;
    if (first_place >= seq.query_places.end) return;
    const int first_query = static_cast<int>(first_place - seq.first_query);
    const int lane = FloatTiles::own_column();
    const Interval keys = split_of(FloatTiles::columns_of(seq.keys_of(first_query + lane)), split, kSide);
    if (thread_index() < kSide) shared.draws[lane] = draws_of(seq, head, first_query + lane);
    sync_block();

    std::array<Total, FloatTiles::kOwnRows> totals;
    for (int r = 0; r < FloatTiles::kOwnRows; ++r) {
      const float sink_score = sink(seq, first_place + FloatTiles::row_of(r), head, split);
      totals[r] = {sink_score, lane == 0 && sink_score != -kInfinity ? 1.0F : 0.0F};
    }
    FloatTiles::Sums sums;
    FloatTiles::clear(sums, v.width);
    const OperandRow query = query_row(q, seq, head, first_query + FloatTiles::loaded_row());
    const int64_t kv_head = head / group;
    for (int first = static_cast<int>(keys.begin); first < keys.end; first += kSide) {
      const int loaded = first + FloatTiles::loaded_row() < keys.end ? first + FloatTiles::loaded_row() : -1;
      const auto products = tiles.products(query, key_row(k, k_tail, seq, kv_head, loaded), k.width);
      const int j = first + lane;
      const SeenColumns seers = seq.queries_of(j);
      FloatTiles::ByOwnRow factors{1, 1, 1, 1};
      PLAIT_NO_UNROLL
      for (int r = 0; r < FloatTiles::kOwnRows; ++r) {
        const int row = FloatTiles::row_of(r);
        const int i = first_query + row;
        const bool shown = i >= 0 && seers.has(i) && !is_masked(seq.index, head, i, j);
        const float score = shown ? score_or_weight(seq, head, i, j, products[r]) : hstu ? 0 : -kInfinity;
        float weight = score;
        if (!hstu) {
          Total& total = totals[r];
          const float max_score = fmaxf(total.max_score, warp_reduce(fmaxf(score, -kInfinity), Max()));
          factors[r] = expf(total.max_score - base_for(max_score));
          weight = expf(score - base_for(max_score));
          total = {max_score, factors[r] * total.exp_sum + weight};
          if (score != -kInfinity && (weight == 0 || !is_kept(shared.draws[row], seq.index, head, i, j)))
            weight = -0.0F;
        }
        tiles.weights[lane][row] = weight;
      }
      tiles.add_weighted(sums, factors, key_row(v, v_tail, seq, kv_head, loaded), v.width);
    }

    PLAIT_NO_UNROLL
    for (int r = 0; r < FloatTiles::kOwnRows; ++r) {
      const int64_t place = first_place + FloatTiles::row_of(r);
      if (place >= seq.query_places.end) break;
      const float exp_sum = hstu ? 1 : warp_reduce(totals[r].exp_sum, Plus());
      FloatTiles::for_sums(sums, r, v.width, [&](int channel, float sum) {
        write(split, seq.index, place, head, channel, gain * sum, exp_sum);
      });
      if (lane == 0) write_lse(split, seq.index, place, head, totals[r].max_score, exp_sum);
    }
  }
};

}  // namespace

AttentionKernel float_attention(const AttentionProblem& problem) {
  const auto launch_splits = [](const AttentionProblem& split) {
    const FloatAttentionKernel kernel{split};
    launch(kernel.blocks(), kernel);
  };
  return {launch_splits, FloatAttentionKernel{problem}.blocks()};
}

}  // namespace plait::cuda
