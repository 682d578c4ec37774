// Attention for few queries on the engine's pages, which takes as long as reading them. So keys and values go straight
// from memory to the operands of tensor cores, and warps share nothing until the end.
//
// A block has up to 16 pairs of a query and a head that share one KV head, and one run of the values' channels. Its
// warps take tiles of 16 keys in turns. Lane (g, t) loads vector t of every 32 channels of keys g and g + 8, and reads
// the queries in the same order. It loads vector g of every 64 channels of values 2t, 2t + 1, 2t + 8 and 2t + 9, and so
// ends up with channels [16t, 16t + 16) of every 64.

#include "plait/backend/cuda/kernels/attention/decoding_attention.h"

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/loops.h"

namespace plait::cuda {
namespace {

constexpr int kDecodingKeys = 16;
constexpr int kRunChannels = 128;

constexpr int64_t channel_runs(const AttentionProblem& problem) { return ceil_div(problem.v.width, kRunChannels); }
constexpr int64_t row_tiles(const AttentionProblem& problem) {
  return ceil_div(problem.most_places * problem.group, kDecodingRows);
}

template <class T>
struct DecodingAttentionKernel : AttentionProblem {
  static constexpr int kThreads = 128;
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kResidentBlocks = 3;
  // The sequences and their pages come from the host, so they can be read at once.
  static constexpr bool kAwaitsEarlierKernels = true;

  /// For keys g and g + 8, each 32 channels of a run.
  using KeyVectors = std::array<std::array<Quad, kRunChannels / 32>, 2>;
  /// For each 64 channels of the run, the lane's four values.
  using ValueVectors = std::array<std::array<Quad, 4>, kRunChannels / 64>;
  using Products = std::array<std::array<float, 4>, 2>;
  using Sums = std::array<std::array<float, 4>, kRunChannels / 8>;

  struct Softmax {
    float max_score = -kInfinity;
    float exp_sum = 0;
  };

  struct SharedMemory {
    union {
      // The padding puts neighbouring rows in different banks.
      alignas(sizeof(
          Quad)) std::array<std::array<T, round_up(KvPages::kMaxHeadDim, kRunChannels) + 32>, kDecodingRows> queries;
      std::array<std::array<std::array<float, kRunChannels + 1>, kDecodingRows>, kWarps> sums;
    };
    std::array<std::array<Softmax, kDecodingRows>, kWarps> softmaxes;
  };

  /// The part of a page that holds 16 keys of one head. Of these, only `live` may be read.
  struct KeyTile {
    PLAIT_DEVICE Quad vector(const T* rows, int key, int channel) const {
      const bool present = live.begin <= key && key < live.end && channel < width;
      return present ? load_quad(rows + key * width + channel) : Quad{};
    }

    const T* keys;
    const T* values;
    int width;
    struct {
      int begin;
      int end;
    } live;
  };

  /// A page may have been freed if it lies between a bidirectional prefix and a window.
  PLAIT_DEVICE KeyTile tile_at(const AttendingSequence& seq, int kv_head, int first, Interval keys) const {
    const int32_t page = block_table(0, seq.first_page + first / kPageTokens).template as<int32_t>();
    const auto rows = [&](const AttentionOperand& pool) { return &pool(page, first % kPageTokens, kv_head).as<T>(); };
    const int end = page < 0 ? 0 : static_cast<int>(keys.end) - first;
    return {rows(k), rows(v), static_cast<int>(k.width), {static_cast<int>(keys.begin) - first, end}};
  }

  static PLAIT_DEVICE KeyVectors load_keys(const KeyTile& tile, int first_channel, int g, int t) {
    KeyVectors vectors;
    PLAIT_UNROLL
    for (int i = 0; i < 2 * kRunChannels / 32; ++i)
      vectors[i % 2][i / 2] = tile.vector(tile.keys, g + i % 2 * 8, first_channel + i / 2 * 32 + t * kVectorSize);
    return vectors;
  }

  static PLAIT_DEVICE ValueVectors load_values(const KeyTile& tile, int first_channel, int g, int t) {
    ValueVectors vectors;
    PLAIT_UNROLL
    for (int i = 0; i < 4 * kRunChannels / 64; ++i) {
      vectors[i / 4][i % 4] =
          tile.vector(tile.values, 2 * t + i % 2 + i % 4 / 2 * 8, first_channel + i / 4 * 64 + g * kVectorSize);
    }
    return vectors;
  }

  PLAIT_DEVICE void add_products(Products& products, const SharedMemory& shared, const KeyVectors& keys,
                                 int first_channel, int g, int t) const {
    PLAIT_UNROLL
    for (int i = 0; i < kRunChannels / 32; ++i) {
      if (first_channel + 32 * i >= k.width) break;
      const Quad upper = load_quad(&shared.queries[g][first_channel + 32 * i + t * kVectorSize]);
      const Quad lower = load_quad(&shared.queries[g + 8][first_channel + 32 * i + t * kVectorSize]);
      PLAIT_UNROLL
      for (int n = 0; n < 2; ++n) {
        multiply_add<T>(products[n], {upper[0], lower[0], upper[1], lower[1]}, keys[n][i][0], keys[n][i][1]);
        multiply_add<T>(products[n], {upper[2], lower[2], upper[3], lower[3]}, keys[n][i][2], keys[n][i][3]);
      }
    }
  }

  /// Turns the scores of row `half` into weights, and rescales the row's earlier sums.
  static PLAIT_DEVICE void weigh(Products& scores, int half, Softmax& softmax, Sums& sums) {
    float max_score = softmax.max_score;
    PLAIT_UNROLL
    for (int i = 0; i < 4; ++i) max_score = fmaxf(max_score, scores[i / 2][2 * half + i % 2]);
    max_score = fmaxf(max_score, shuffle_xor(max_score, 1));
    max_score = fmaxf(max_score, shuffle_xor(max_score, 2));
    const float rescale = fast_exp(softmax.max_score - base_for(max_score));
    softmax = {max_score, rescale * softmax.exp_sum};
    PLAIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      float& score = scores[i / 2][2 * half + i % 2];
      softmax.exp_sum += score = fast_exp(score - base_for(max_score));
    }
    PLAIT_UNROLL
    for (int i = 0; i < kRunChannels / 4; ++i) sums[i / 2][2 * half + i % 2] *= rescale;
  }

  PLAIT_DEVICE void add_values(Sums& sums, const Products& weights, const ValueVectors& values,
                               int first_channel) const {
    const auto& [left, right] = weights;
    const Quad a = narrow_vector<T>({left[0], left[1], left[2], left[3], right[0], right[1], right[2], right[3]});
    PLAIT_UNROLL
    for (int n = 0; n < kRunChannels / 8; ++n) {
      if (first_channel + n / 8 * 64 >= v.width) break;
      const auto& four = values[n / 8];
      const int word = n % 8 / 2;
      const uint32_t halves = n % 2 == 0 ? 0x5410 : 0x7632;
      multiply_add<T>(sums[n], a, permute_bytes(four[0][word], four[1][word], halves),
                      permute_bytes(four[2][word], four[3][word], halves));
    }
  }

  /// A block's pair of a query and a head.
  struct Row {
    int query;
    int head;
  };

  /// Joins the warps' softmaxes.
  template <class RowAt>
  PLAIT_DEVICE void finish(const SharedMemory& shared, const AttendingSequence& seq, int rows, const RowAt& row_at,
                           int first_channel, int split) const {
    PLAIT_NO_UNROLL
    for (int i = thread_index(); i < rows * kRunChannels; i += kThreads) {
      const int row = i / kRunChannels;
      const int channel = first_channel + i % kRunChannels;
      if (channel >= v.width) continue;
      const int64_t place = seq.first_query + row_at(row).query;
      const int head = row_at(row).head;
      const float sink_score = sink(seq, place, head, split);
      float max_score = sink_score;
      for (const auto& of_warp : shared.softmaxes) max_score = fmaxf(max_score, of_warp[row].max_score);
      float exp_sum = fast_exp(sink_score - base_for(max_score));
      float sum = 0;
      PLAIT_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) {
        const float weight = fast_exp(shared.softmaxes[warp][row].max_score - base_for(max_score));
        exp_sum += weight * shared.softmaxes[warp][row].exp_sum;
        sum += weight * shared.sums[warp][row][i % kRunChannels];
      }
      write(split, seq.index, place, head, channel, sum, exp_sum);
      if (channel == 0) write_lse(split, seq.index, place, head, max_score, exp_sum);
    }
  }

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    int rest = block_index();
    const auto take = [&](int64_t count) {
      return std::exchange(rest, rest / static_cast<int>(count)) % static_cast<int>(count);
    };
    const int first_channel = take(channel_runs(*this)) * kRunChannels;
    const int first_row = take(row_tiles(*this)) * kDecodingRows;
    const int kv_head = take(static_cast<int>(heads) / static_cast<int>(group));
    const int split = take(splits);
    const AttendingSequence seq = sequence(rest);
    const auto row_at = [&, size = static_cast<int>(group)](int row) {
      return Row{(first_row + row) / size, kv_head * size + (first_row + row) % size};
    };
    const int rows = std::min(static_cast<int>(seq.queries * group) - first_row, +kDecodingRows);
    if (rows <= 0) return await_earlier_kernels();

    const Interval seen = seq.visible_keys({row_at(0).query, row_at(rows - 1).query + 1});
    const Interval tiles = split_of({seen.begin / kDecodingKeys * kDecodingKeys, seen.end}, split, kDecodingKeys);
    const Interval keys = overlap(tiles, seen);
    const int lane = thread_index() % kWarp;
    const int warp = thread_index() / kWarp;
    const int g = lane / 4;
    const int t = lane % 4;
    constexpr int kTurn = kWarps * kDecodingKeys;
    int first = static_cast<int>(tiles.begin) + warp * kDecodingKeys;
    KeyTile tile = first < keys.end ? tile_at(seq, kv_head, first, keys) : KeyTile{};
    const auto prefetch_tile = [&](const KeyTile& next) {
      for (int i = lane * 64; i < std::min(next.live.end, +kDecodingKeys) * k.width; i += kWarp * 64) {
        prefetch(next.keys + i);
        prefetch(next.values + i);
      }
    };
    prefetch_tile(tile);
    if (first + kTurn < keys.end) prefetch_tile(tile_at(seq, kv_head, first + kTurn, keys));
    await_earlier_kernels();

    // Rows past the end are left as they are. Whatever they hold reaches only their own sums.
    for (int row = thread_index() / 16; row < rows; row += kThreads / 16) {
      for (int channel = thread_index() % 16 * kVectorSize; channel < round_up(q.width, 32);
           channel += 16 * kVectorSize)
        store_vector(&shared.queries[row][channel],
                     query<T>(seq, seq.first_query + row_at(row).query, row_at(row).head, channel));
    }
    sync_block();

    const std::array<Row, 2> own_rows{row_at(g), row_at(g + 8)};
    std::array<Softmax, 2> softmaxes;
    Sums sums{};
    for (; first < keys.end; first += kTurn) {
      const KeyTile current = tile;
      KeyVectors key_vectors = load_keys(current, 0, g, t);
      const ValueVectors values = load_values(current, first_channel, g, t);
      if (first + kTurn < keys.end) {
        tile = tile_at(seq, kv_head, first + kTurn, keys);
        prefetch_tile(tile);
      }
      Products scores{};
      for (int channel = 0; channel < k.width; channel += kRunChannels) {
        if (channel > 0) key_vectors = load_keys(current, channel, g, t);
        add_products(scores, shared, key_vectors, channel, g, t);
      }
      PLAIT_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (8 * half >= rows) break;
        PLAIT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int key = i / 2 * 8 + 2 * t + i % 2;
          const bool is_live = g + 8 * half < rows && current.live.begin <= key && key < current.live.end;
          float& product = scores[i / 2][2 * half + i % 2];
          product = is_live ? score(seq, own_rows[half].head, own_rows[half].query, first + key, product) : -kInfinity;
        }
        weigh(scores, half, softmaxes[half], sums);
      }
      add_values(sums, scores, values, first_channel);
    }

    sync_block();
    PLAIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= rows) break;
      Softmax& softmax = softmaxes[half];
      softmax.exp_sum += shuffle_xor(softmax.exp_sum, 1);
      softmax.exp_sum += shuffle_xor(softmax.exp_sum, 2);
      if (t == 0) shared.softmaxes[warp][g + 8 * half] = softmax;
      PLAIT_UNROLL
      for (int i = 0; i < kRunChannels / 4; ++i)
        shared.sums[warp][g + 8 * half][i / 16 * 64 + 16 * t + i % 2 * 8 + i / 2 % 8] = sums[i / 2][2 * half + i % 2];
    }
    sync_block();
    finish(shared, seq, rows, row_at, first_channel, split);
  }
};

}  // namespace

int64_t decoding_blocks(const AttentionProblem& problem) {
  return problem.sequences * (problem.heads / problem.group) * row_tiles(problem) * channel_runs(problem);
}

void decoding_attention(const AttentionProblem& problem) {
  const int64_t blocks = decoding_blocks(problem) * problem.splits;
  problem.k.dtype == DType::bf16 ? launch(blocks, DecodingAttentionKernel<Bf16>{problem})
                                 : launch(blocks, DecodingAttentionKernel<F16>{problem});
}

}  // namespace plait::cuda
