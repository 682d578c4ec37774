#pragma once

// What attention's kernels share. A call on the engine's pages and a call on a caller's tensors, with softmax or with
// HSTU's weights, all become an `AttentionProblem`.

#include <cmath>
#include <numbers>

#include "plait/backend/cuda/kernels/attention/hstu_rules.h"
#include "plait/backend/cuda/kernels/attention/operands.h"
#include "plait/backend/cuda/kernels/attention/visibility.h"
#include "plait/backend/dropout_draws.h"

namespace plait::cuda {

using ScoreRules = ScoreRulesFor<View>;

constexpr float kScoreToPowerOf2 = std::numbers::log2e_v<float>;

struct DropoutRules {
  constexpr explicit operator bool() const { return threshold > 0 || mask; }

  uint32_t threshold = 0;
  uint64_t seed = 0;
  uint64_t offset = 0;
  View mask;  // Optional, in place of draws: [B, H, queries, keys]
};

/// A weight, and its derivative by the scaled score. Both are 0 if the key is hidden.
struct HstuWeight {
  float value = 0;
  float slope = 0;
};

struct AttentionProblem {
  PLAIT_DEVICE StridedSequence strided_sequence(int64_t index) const {
    return strided != nullptr ? strided[index] : every_sequence;
  }

  PLAIT_DEVICE AttendingSequence sequence(int64_t index) const {
    if (batched != nullptr) {
      const BatchedSequence seq = batched[index];
      const Interval places = Interval{0, seq.queries} + seq.first_query;
      return {Visibility::of(seq, window), index, places, seq.first_query, 0, seq.first_page};
    }
    const StridedSequence given = strided_sequence(index);
    AttendingSequence seq{Visibility::of(given), index, given.query_places, given.queries.begin, given.keys.begin};
    seq.first_position = static_cast<int>(given.first_position);
    seq.context = static_cast<int>(given.context);
    seq.history = static_cast<int>(given.history);
    seq.group_size = hstu.group_size;
    seq.keys_before_tail = static_cast<int>(given.keys.size());
    seq.first_in_tail = given.tail.begin;
    return seq;
  }

  /// Query i's row of `q`, or of a tensor shaped like it.
  static PLAIT_DEVICE OperandRow query_row(const AttentionOperand& tensor, const AttendingSequence& seq, int64_t head,
                                           int i) {
    return seq.has_query(i) ? OperandRow{&tensor, seq.index, seq.first_query + i, head} : OperandRow{};
  }

  /// Key j's row of `k` or `v`. A freed page is asked for only if it lies between a bidirectional prefix and a window.
  /// Its keys are hidden, so the sequence's first page can stand in for it.
  PLAIT_DEVICE OperandRow stored_row(const AttentionOperand& tensor, const AttendingSequence& seq, int64_t head,
                                     int64_t j) const {
    const int64_t place = seq.first_key + j;
    if (!block_table) return {&tensor, seq.index, place, head};
    const uint32_t entry = static_cast<uint32_t>(place) / static_cast<uint32_t>(page_tokens);
    int64_t page = block_table(seq.index, seq.first_page + entry).index();
    if (page < 0) page = block_table(seq.index, seq.first_page).index();
    return {&tensor, page, place - entry * page_tokens, head};
  }

  template <class T>
  PLAIT_DEVICE const T* row_of(const AttentionOperand& tensor, const AttendingSequence& seq, int64_t head,
                               int64_t j) const {
    return stored_row(tensor, seq, head, j).address_in<T>(tensor);
  }

  /// As `stored_row`, for any j, also one that is padding or in the tail.
  PLAIT_DEVICE OperandRow key_row(const AttentionOperand& tensor, const AttentionOperand& tail,
                                  const AttendingSequence& seq, int64_t head, int j) const {
    if (!seq.has_key(j)) return {};
    if (j < seq.keys_before_tail) return stored_row(tensor, seq, head, j);
    return {&tail, seq.index, seq.first_in_tail + j - seq.keys_before_tail, head};
  }

  /// One vector of a query, which is stored as f32 or `T`. A query that is padding reads as zeros.
  template <class T>
  PLAIT_DEVICE FloatVector query(const AttendingSequence& seq, int64_t place, int64_t head, int channel) const {
    if (!seq.has_query(place - seq.first_query)) return {};
    const View::Element first = q(seq.index, place, head);
    return q.dtype == DType::f32 ? q.load(&first.as<float>(), channel) : q.load(&first.as<T>(), channel);
  }

  PLAIT_DEVICE float capped(float score) const {
    return rules.softcap != 0 ? rules.softcap * tanhf(score / rules.softcap) : score;
  }

  /// Adds the biases to a scaled and capped score. `offset` is how far key j lies after query i.
  PLAIT_DEVICE float biased(float score, int64_t b, int64_t head, int64_t i, int64_t j, int64_t offset) const {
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

  PLAIT_DEVICE bool is_masked(int64_t b, int64_t head, int64_t i, int64_t j) const {
    return rules.mask && rules.mask(b, head, i, j).as<uint8_t>() == 0;
  }

  /// Applies all the rules to a scaled score.
  PLAIT_OUT_OF_LINE float modified(float score, int64_t b, int64_t head, int64_t i, int64_t j, int64_t offset) const {
    return is_masked(b, head, i, j) ? -kInfinity : biased(capped(score), b, head, i, j, offset);
  }

  /// Whether a bias of -inf or a multiplier of 0 hides a key.
  PLAIT_DEVICE bool is_cancelled(int64_t b, int64_t head, int i, int j) const {
    return (rules.bias && rules.bias(b, head, i, j) == -kInfinity) ||
           (hstu.multipliers && hstu.multipliers(b, head, i, j) == 0);
  }

  PLAIT_DEVICE HstuWeight hstu_weight(const AttendingSequence& seq, int64_t head, int i, int j, float product) const {
    const float multiplier = hstu.multipliers ? hstu.multipliers(seq.index, head, i, j) : 1.0F;
    const float bias = rules.bias ? rules.bias(seq.index, head, i, j) : 0.0F;
    if (multiplier == 0 || bias == -kInfinity) return {};
    const float x = rules.scale * (product + bias + hstu.relative_bias(seq, i, j));
    const float gate = fast_divide(1, 1 + expf(-x));
    return {multiplier * x * gate, multiplier * gate * (1 + x * (1 - gate))};
  }

  /// For a pair that the sequence and the mask show, the score, or for HSTU, the weight.
  PLAIT_DEVICE float score_or_weight(const AttendingSequence& seq, int64_t head, int i, int j, float product) const {
    if (hstu) return hstu_weight(seq, head, i, j, product).value;
    return biased(capped(rules.scale * product), seq.index, head, i, j, seq.offset(i, j));
  }

  PLAIT_DEVICE DropoutDraws draws_of(const AttendingSequence& seq, int64_t head, int i) const {
    return dropout.threshold > 0 ? DropoutDraws(dropout.seed, dropout.offset, seq.index, head, i) : DropoutDraws{};
  }

  PLAIT_DEVICE bool is_drawn(const DropoutDraws& draws, int j) const {
    return draws.at(static_cast<uint32_t>(j)) >= dropout.threshold;
  }

  PLAIT_DEVICE bool is_kept(const DropoutDraws& draws, int64_t b, int64_t head, int i, int j) const {
    return dropout.mask ? dropout.mask(b, head, i, j).as<uint8_t>() != 0 : is_drawn(draws, j);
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

  // One of these lists, or else `every_sequence`:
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

  // Only operators have these.
  StridedSequence every_sequence;
  DropoutRules dropout;
  HstuRules hstu;
  AttentionOperand k_tail;
  AttentionOperand v_tail;
  float gain = 1;  // Multiplies every weight: 1 / (1 - p) with dropout, or HSTU's scale.
};

/// The value to subtract from scores before exp. It must be finite even where no key has been seen.
PLAIT_DEVICE float base_for(float max_score) { return max_score == -kInfinity ? 0 : max_score; }

/// It may use the first scratch area, and for HSTU, the second.
AttentionProblem problem_of(const StridedAttentionArgs& args);

struct AttentionKernel {
  void (*launch)(const AttentionProblem& problem);
  int64_t blocks;  // For each split.
};

/// Splits the keys if the kernel has too few blocks to fill the GPU, and merges the results. `out` is [B, S, H, D] and
/// `lse`, if given, [B, H, S]. For packed sequences, both have a stride of 0 along B.
void launch_attention(AttentionProblem problem, int64_t longest, const TensorView& out, const TensorView& lse,
                      AttentionKernel kernel);
/// The same, with the kernel that suits the problem.
void launch_attention(const AttentionProblem& problem, int64_t longest, const TensorView& out, const TensorView& lse);

/// Tensor cores take 16-bit heads of up to this many channels.
constexpr int kTiledChannels = 256;

inline int64_t widest_head(const AttentionProblem& problem) { return std::max(problem.k.width, problem.v.width); }

inline bool suits_tensor_cores(const AttentionProblem& problem) {
  return problem.k.dtype != DType::f32 && widest_head(problem) <= kTiledChannels;
}

AttentionKernel tiled_attention(const AttentionProblem& problem);
/// For any type and width.
AttentionKernel float_attention(const AttentionProblem& problem);
/// Has a block for each head of each query. It knows neither dropout nor HSTU.
AttentionKernel split_attention(const AttentionProblem& problem);

}  // namespace plait::cuda
