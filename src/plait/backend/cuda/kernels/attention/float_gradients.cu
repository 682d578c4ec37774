// dQ, dK and dV in f32. A block computes one of the three, for some tokens of one head.

#include "plait/backend/cuda/kernels/attention/gradients.h"

namespace plait::cuda {
namespace {

struct FloatGradientKernel : GradientProblem {
  static constexpr int kThreads = FloatTiles::kThreads;
  static constexpr int kSide = FloatTiles::kSide;
  using SharedMemory = FloatTiles;

  constexpr int64_t kv_heads() const { return heads / group; }
  constexpr int64_t key_blocks() const { return ceil_div(most_key_places, kSide) * kv_heads(); }
  constexpr int64_t blocks_each() const { return 2 * key_blocks() + ceil_div(most_places, kSide) * heads; }

  PLAIT_DEVICE void operator()(FloatTiles& tiles) const {
    const AttendingSequence seq = sequence(block_index() / blocks_each());
    int64_t block = block_index() % blocks_each();
    const bool of_values = block < key_blocks();
    const bool of_queries = block >= 2 * key_blocks();
    block -= of_queries ? 2 * key_blocks() : of_values ? 0 : key_blocks();
    const int64_t own_heads = of_queries ? heads : kv_heads();
    const int64_t own_head = block % own_heads;
    const Interval places = of_queries ? seq.query_places : strided_sequence(seq.index).key_places;
    const int64_t first_place = places.begin + block / own_heads * kSide;
    if (first_place >= places.end) return;
    const int first_row = static_cast<int>(first_place - (of_queries ? seq.first_query : seq.first_key));
    const int lane = FloatTiles::own_column();
    const Interval columns =
        FloatTiles::columns_of(of_queries ? seq.keys_of(first_row + lane) : seq.queries_of(first_row + lane));

    const AttentionOperand& gradient = of_queries ? dq : of_values ? dv : dk;
    const int width = static_cast<int>(gradient.width);
    FloatTiles::Sums sums;
    FloatTiles::clear(sums, width);
    const Interval query_heads = of_queries ? Interval{0, 1} + own_head : Interval{0, group} + own_head * group;
    for (int64_t head = query_heads.begin; head < query_heads.end; ++head) {
      for (int first = static_cast<int>(columns.begin); first < columns.end; first += kSide) {
        differentiate_square(tiles, seq, head, of_queries ? first_row : first, of_queries ? first : first_row,
                             !of_values, [&](int r, const PairGradient& pair) {
                               const int query = FloatTiles::row_of(r);
                               (of_queries ? tiles.weights[lane][query] : tiles.weights[query][lane]) =
                                   of_values ? pair.weight : pair.dscore;
                             });
        const int loaded = first + FloatTiles::loaded_row();
        tiles.add_weighted(sums, {1, 1, 1, 1},
                           of_queries ? dense_key_row(k, seq, head / group, loaded)
                                      : query_row(of_values ? dout : q, seq, head, loaded),
                           width);
      }
    }
    const float factor = of_values ? gain : gain * rules.scale;
    for (int r = 0; r < FloatTiles::kOwnRows && first_place + FloatTiles::row_of(r) < places.end; ++r) {
      FloatTiles::for_sums(sums, r, width, [&](int channel, float sum) {
        View::Element element = gradient(seq.index, first_place + FloatTiles::row_of(r), own_head);
        element.offset += channel * gradient.step;
        element.set(factor * sum);
      });
    }
  }
};

}  // namespace

void float_gradients(const GradientProblem& problem) {
  const FloatGradientKernel kernel{problem};
  launch(problem.sequences * kernel.blocks_each(), kernel);
}

}  // namespace plait::cuda
