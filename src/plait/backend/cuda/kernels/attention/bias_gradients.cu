// The gradients of biases, which are sums of dS. They are computed in f32, whatever the operands' type.

#include "plait/backend/cuda/kernels/attention/gradients.h"

namespace plait::cuda {
namespace {

constexpr int kBiasSide = FloatTiles::kSide;

/// A block has one square of dbias, and visits in order all the squares of scores to which that was broadcast.
struct BiasGradientKernel : GradientProblem {
  static constexpr int kThreads = FloatTiles::kThreads;
  using SharedMemory = FloatTiles;

  constexpr bool is_broadcast(int axis) const { return dbias.strides[axis] == 0; }
  constexpr int64_t steps(int axis) const { return axis < 2 ? extents[axis] : ceil_div(extents[axis], kBiasSide); }
  constexpr int64_t parts(int axis) const { return is_broadcast(axis) ? 1 : steps(axis); }

  PLAIT_DEVICE void operator()(FloatTiles& tiles) const {
    std::array<Interval, 4> own;
    int64_t rest = block_index();
    for (int axis = 3; axis >= 0; rest /= parts(axis--))
      own[axis] = share(steps(axis), parts(axis), rest % parts(axis));
    FloatTiles::ByOwnRow sums{};
    for (int64_t b = own[0].begin; b < own[0].end; ++b) {
      const AttendingSequence seq = sequence(b);
      for (int64_t square = 0; square < own[2].size() * own[3].size(); ++square) {
        const auto first_query = static_cast<int>((own[2].begin + square / own[3].size()) * kBiasSide);
        const auto first_key = static_cast<int>((own[3].begin + square % own[3].size()) * kBiasSide);
        if (!shows_any(seq, first_query, first_key)) continue;
        for (int64_t head = own[1].begin; head < own[1].end; ++head) {
          differentiate_square(tiles, seq, head, first_query, first_key, true,
                               [&](int r, const PairGradient& pair) { sums[r] += pair.dbias; });
        }
      }
    }

    const int column = FloatTiles::own_column();
    for (int r = 0; r < FloatTiles::kOwnRows; ++r) tiles.weights[FloatTiles::row_of(r)][column] = sums[r];
    sync_block();
    const int rows = is_broadcast(2) ? kBiasSide : 1;
    const int columns = is_broadcast(3) ? kBiasSide : 1;
    for (int r = 0; r < FloatTiles::kOwnRows; ++r) {
      const int row = FloatTiles::row_of(r);
      const int64_t i = own[2].begin * kBiasSide + row;
      const int64_t j = own[3].begin * kBiasSide + column;
      if (row % rows != 0 || column % columns != 0 || i >= extents[2] || j >= extents[3]) continue;
      double sum = 0;
      PLAIT_NO_UNROLL
      for (int n = 0; n < rows * columns; ++n) sum += tiles.weights[row + n / columns][column + n % columns];
      dbias(own[0].begin, own[1].begin, i, j).set(gain * rules.bias_scale * static_cast<float>(sum));
    }
  }

  View dbias;
  std::array<int64_t, 4> extents;
};

/// One block's share of the gradients of HSTU's relative biases.
struct RelativeSums {
  std::array<float, 2 * kBiasSide - 1> by_offset;
  std::array<float, ops::HstuAttention::kMaxTimeBuckets> by_bucket;
};

/// Squares start at multiples of their side, in the positions of both queries and keys. A block has one diagonal of
/// squares, in a share of all heads, so each of a thread's pairs always has the same offset.
struct RelativeGradientKernel : GradientProblem {
  static constexpr int kThreads = FloatTiles::kThreads;
  static constexpr int kWarps = kThreads / kWarp;

  struct SharedMemory {
    FloatTiles tiles;
    std::array<std::array<uint8_t, kBiasSide>, kBiasSide> buckets;
    std::array<std::array<float, kBiasSide>, ops::HstuAttention::kMaxTimeBuckets> by_bucket_and_column;
  };

  /// Each warp adds to its own buckets.
  static PLAIT_DEVICE void add_to_buckets(SharedMemory& shared) {
    const int column = FloatTiles::own_column();
    sync_block();
    for (int row = 0; row < kBiasSide; ++row) {
      const int bucket = shared.buckets[row][column];
      if (bucket % kWarps == thread_index() / kWarp)
        shared.by_bucket_and_column[bucket][column] += shared.tiles.weights[row][column];
    }
    sync_block();
  }

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    auto& dscores = shared.tiles.weights;
    const int column = FloatTiles::own_column();
    const int shift = (block_index() % diagonals - diagonals / 2) * kBiasSide;
    const Interval all_heads = share(sequences * heads, shares, block_index() / diagonals);
    for (int bucket = thread_index() / kWarp; bucket <= hstu.last_bucket; bucket += kWarps)
      shared.by_bucket_and_column[bucket][column] = 0;
    FloatTiles::ByOwnRow by_offset{};
    for (int64_t all_head = all_heads.begin; all_head < all_heads.end; ++all_head) {
      const AttendingSequence seq = sequence(all_head / heads);
      // With more queries than keys, the first positions are negative.
      const int lowest = seq.first_position & -kBiasSide;
      for (int position = std::max(lowest, -shift); position < seq.keys && position + shift < seq.keys;
           position += kBiasSide) {
        const int first_query = position - seq.first_position;
        const int j = position + shift + column;
        if (!shows_any(seq, first_query, position + shift)) continue;
        differentiate_square(shared.tiles, seq, all_head % heads, first_query, position + shift, true,
                             [&](int r, const PairGradient& pair) {
                               const int row = FloatTiles::row_of(r);
                               const bool timed = hstu.time_bias != nullptr && pair.dbias != 0;
                               by_offset[r] += dscores[row][column] = pair.dbias;
                               shared.buckets[row][column] = timed ? hstu.time_bucket(seq, first_query + row, j) : 0;
                             });
        if (hstu.time_bias != nullptr) add_to_buckets(shared);
      }
    }

    for (int r = 0; r < FloatTiles::kOwnRows; ++r) dscores[FloatTiles::row_of(r)][column] = by_offset[r];
    sync_block();
    RelativeSums& own = sums[block_index()];
    if (const int offset = thread_index() - (kBiasSide - 1); offset < kBiasSide) {
      float sum = 0;
      for (int row = std::max(-offset, 0); row < kBiasSide - std::max(offset, 0); ++row)
        sum += dscores[row][row + offset];
      own.by_offset[thread_index()] = sum;
    }
    if (thread_index() <= hstu.last_bucket) {
      float sum = 0;
      // Starting in different columns avoids conflicts of banks.
      for (int n = 0; n < kBiasSide; ++n) sum += shared.by_bucket_and_column[thread_index()][(column + n) % kBiasSide];
      own.by_bucket[thread_index()] = sum;
    }
  }

  int diagonals;
  int shares;
  RelativeSums* sums;  // [shares, diagonals]
};

/// A warp adds up the blocks' sums for each bucket, and then for each offset from -reach to reach.
struct RelativeTotalKernel {
  static constexpr int kThreads = kWarp;

  PLAIT_DEVICE void operator()() const {
    const bool is_bucket = block_index() < buckets;
    const int offset = block_index() - buckets - reach;
    // An offset is on the diagonal at or below it, and on the next.
    const int lower = (offset & -kBiasSide) / kBiasSide + diagonals / 2;
    const Interval own = is_bucket ? Interval{0, diagonals} : overlap({lower, lower + 2}, {0, diagonals});
    double sum = 0;
    for (int64_t n = thread_index(); n < own.size() * shares; n += kThreads) {
      const int64_t diagonal = own.begin + n % own.size();
      const RelativeSums& part = sums[n / own.size() * diagonals + diagonal];
      const int64_t within = offset - (diagonal - diagonals / 2) * kBiasSide + kBiasSide - 1;
      sum += is_bucket ? part.by_bucket[block_index()] : within >= 0 ? part.by_offset[within] : 0;
    }
    sum = warp_reduce(sum, Plus());
    if (thread_index() == 0) (is_bucket ? dtime_bias[block_index()] : dposition_bias[offset]) = factor * sum;
  }

  const RelativeSums* sums;
  int diagonals;
  int shares;
  int buckets;
  int reach;
  float factor;
  float* dtime_bias;
  float* dposition_bias;  // Its middle.
};

}  // namespace

void sum_dbias(const GradientProblem& problem, const TensorView& dbias) {
  const BiasGradientKernel kernel{problem, dbias, {dbias.shape[0], dbias.shape[1], dbias.shape[2], dbias.shape[3]}};
  launch(kernel.parts(0) * kernel.parts(1) * kernel.parts(2) * kernel.parts(3), kernel);
}

void sum_relative_dbias(const GradientProblem& problem, const HstuWeights& hstu) {
  constexpr int64_t kBlocksToFill = 16;
  const int64_t longest = std::max(problem.most_places, problem.most_key_places);
  const int64_t all_heads = problem.sequences * problem.heads;
  if ((hstu.dposition_bias == nullptr && hstu.dtime_bias == nullptr) || longest * all_heads == 0) return;
  const auto diagonals = static_cast<int>(2 * ceil_div(longest, kBiasSide) + 1);
  const auto shares =
      static_cast<int>(std::min(all_heads, ceil_div(kBlocksToFill * current_gpu().multiprocessors, diagonals)));
  auto* sums = scratch<RelativeSums>(ScratchArea::third, int64_t{shares} * diagonals);
  launch(int64_t{shares} * diagonals, RelativeGradientKernel{problem, diagonals, shares, sums});

  const int64_t middle = std::ssize(hstu.position_bias) / 2;
  const auto buckets = static_cast<int>(hstu.dtime_bias != nullptr ? hstu.time_bias.size() : 0);
  const auto reach = static_cast<int>(std::min(middle, longest - 1));
  const bool by_offset = hstu.dposition_bias != nullptr;
  launch(buckets + (by_offset ? 2 * reach + 1 : 0),
         RelativeTotalKernel{sums, diagonals, shares, buckets, reach, problem.gain * problem.rules.scale,
                             hstu.dtime_bias, by_offset ? hstu.dposition_bias + middle : nullptr});
}

}  // namespace plait::cuda
