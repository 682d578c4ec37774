#pragma once

// What attention's two kernels share. A call on the engine's pages and a call on a caller's tensors both become an
// `AttentionProblem`.

#include <cmath>

#include "plait/backend/cuda/kernels/views.h"
#include "plait/backend/score_rules.h"

namespace plait::cuda {

/// Queries, keys or values: [sequence or page, position, head, channel]
struct AttentionOperand : View {
  AttentionOperand(const TensorView& tensor) : View(tensor), width(static_cast<int>(tensor.width())) {
    auto bits = reinterpret_cast<uintptr_t>(data);
    for (int axis = 0; axis < 3; ++axis) bits |= strides[axis] * bit_width(dtype) / 8;
    aligned = strides[3] == 1 && bits % sizeof(Quad) == 0;
  }

  PLAIT_DEVICE bool has_vector_at(int channel) const { return aligned && channel + kVectorSize <= width; }

  /// Channels beyond the width read as zeros, and so does a null row.
  template <class T>
  PLAIT_DEVICE FloatVector load(const T* row, int channel) const {
    if (row != nullptr && has_vector_at(channel)) return load_vector(row + channel);
    FloatVector vector{};
    PLAIT_UNROLL
    for (int i = 0; i < kVectorSize; ++i) {
      if (row != nullptr && channel + i < width) vector[i] = widened(row[(channel + i) * strides[3]]);
    }
    return vector;
  }

  int width;
  bool aligned;
};

/// A place is an index along the second axis of an operand.
struct AttendingSequence : Visibility {
  /// An interval that holds every key that the queries at `places` see.
  PLAIT_DEVICE Interval keys_for(Interval places) const { return visible_keys(places + -first_query); }

  int64_t index = 0;
  Interval query_places;    // Padding included.
  int64_t first_query = 0;  // The place of the first live query.
  int64_t first_key = 0;
  int64_t first_page = 0;
};

using ScoreRules = ScoreRulesFor<View>;

struct AttentionProblem {
  PLAIT_DEVICE AttendingSequence sequence(int64_t index) const {
    if (strided != nullptr) {
      const StridedSequence& seq = strided[index];
      return {Visibility::of(seq), index, seq.query_places, seq.queries.begin, seq.keys.begin};
    }
    const BatchedSequence seq = batched[index];
    const Interval places = Interval{0, seq.queries} + seq.first_query;
    return {Visibility::of(seq, window), index, places, seq.first_query, 0, seq.first_page};
  }

  /// Key j's row of `k` or `v`. A freed page is asked for only if it lies between a bidirectional prefix and a window.
  /// Its keys are hidden, so the sequence's first page can stand in for it.
  template <class T>
  PLAIT_DEVICE const T* row_of(const AttentionOperand& tensor, const AttendingSequence& seq, int64_t head,
                               int64_t j) const {
    const int64_t place = seq.first_key + j;
    if (!block_table) return &tensor(seq.index, place, head).as<T>();
    int64_t page = block_table(seq.index, seq.first_page + place / page_tokens).index();
    if (page < 0) page = block_table(seq.index, seq.first_page).index();
    return &tensor(page, place % page_tokens, head).as<T>();
  }

  /// One vector of a query, which is stored as f32 or `T`. A query that is padding reads as zeros.
  template <class T>
  PLAIT_DEVICE FloatVector query(const AttendingSequence& seq, int64_t place, int64_t head, int channel) const {
    if (!seq.has_query(place - seq.first_query)) return {};
    const View::Element first = q(seq.index, place, head);
    return q.dtype == DType::f32 ? q.load(&first.as<float>(), channel) : q.load(&first.as<T>(), channel);
  }

  /// Applies the rules to a scaled score. `offset` is how far key j lies after query i.
  PLAIT_OUT_OF_LINE float modified(float score, int64_t b, int64_t head, int64_t i, int64_t j, int64_t offset) const {
    if (rules.mask && rules.mask(b, head, i, j).as<uint8_t>() == 0) return -kInfinity;
    if (rules.softcap != 0) score = rules.softcap * tanhf(score / rules.softcap);
    if (rules.bias) {
      const float term = rules.bias(b, head, i, j);
      if (term == -kInfinity) return term;
      score += rules.bias_scale * term;
    }
    if (rules.alibi_slopes) {
      const float distance = fabsf(static_cast<float>(offset));
      score -= rules.alibi_slopes(b, head) * (rules.alibi == ops::Alibi::sqrt ? sqrtf(distance) : distance);
    }
    const int64_t reach = rules.reach;
    return rules.position_bias ? score + rules.position_bias(head, reach + std::clamp(offset, -reach, reach)) : score;
  }

  /// The score of a live query and key, given their `product` q·k.
  PLAIT_DEVICE float score(const AttendingSequence& seq, int64_t head, int64_t i, int64_t j, float product) const {
    if (!seq.sees(i, j)) return -kInfinity;
    const float scaled = rules.scale * product;
    return rules.only_scales() ? scaled : modified(scaled, seq.index, head, i, j, seq.offset(i, j));
  }

  /// The score with which the softmax of the query at `place` starts: its sink in the first split, or else -inf.
  PLAIT_DEVICE float sink(const AttendingSequence& seq, int64_t place, int64_t head, int64_t split) const {
    if (!rules.sinks || split > 0 || !seq.has_query(place - seq.first_query)) return -kInfinity;
    return rules.sinks(head);
  }

  /// One split's share of some keys, in whole tiles.
  PLAIT_DEVICE Interval split_of(Interval keys, int64_t split, int tile) const {
    const Interval tiles = share(ceil_div(keys.size(), tile), splits, split);
    return overlap(Interval{tiles.begin * tile, tiles.end * tile} + keys.begin, keys);
  }

  PLAIT_DEVICE void write(int64_t split, int64_t b, int64_t place, int64_t head, int channel, float sum,
                          float exp_sum) const {
    View::Element element = out(b, place, head, channel);
    element.offset += split * out_split_stride;
    element.set(exp_sum == 0 ? 0 : sum / exp_sum);
  }

  PLAIT_DEVICE void write_lse(int64_t split, int64_t b, int64_t place, int64_t head, float max_score,
                              float exp_sum) const {
    if (!lse) return;
    if (exp_sums) exp_sums(b, head, place, split).set(exp_sum);
    lse(b, head, place, split).set(exp_sum == 0 ? -kInfinity : exp_sums ? max_score : max_score + logf(exp_sum));
  }

  AttentionOperand q;
  AttentionOperand k;
  AttentionOperand v;
  View block_table;  // Optional
  int64_t page_tokens = 0;
  int64_t heads = 0;
  int64_t group = 0;  // How many query heads share a KV head.
  ScoreRules rules;

  // One of these lists:
  const StridedSequence* strided = nullptr;
  const BatchedSequence* batched = nullptr;
  int64_t sequences = 0;
  int64_t most_places = 0;
  int64_t window = 0;  // With `batched`.

  // Each split of the keys has a result of its own.
  int64_t splits = 1;
  View out;
  int64_t out_split_stride = 0;
  View lse;  // Optional: [B, H, S, split]
  // Optional, and shaped as `lse`, which then holds only the maximum scores. Added to a bias near the lowest float, the
  // logarithm of the sum would be lost to rounding.
  View exp_sums;
};

/// The value to subtract from scores before exp. It must be finite even where no key has been seen.
PLAIT_DEVICE float base_for(float max_score) { return max_score == -kInfinity ? 0 : max_score; }

/// The tiled kernel gives each block `kTiledRows` pairs of a query and a head. It takes 16-bit types, with up to
/// `kTiledChannels` channels.
constexpr int kTiledRows = 64;
constexpr int kTiledChannels = 128;

/// Chooses a kernel. `out` is [B, S, H, D] and `lse`, if given, [B, H, S]. For packed sequences, both have a stride of
/// 0 along B.
void launch_attention(AttentionProblem problem, int64_t longest, const TensorView& out, const TensorView& lse);

void tiled_attention(const AttentionProblem& problem);
/// Launches a block for each head of each query.
void split_attention(const AttentionProblem& problem);

}  // namespace plait::cuda
