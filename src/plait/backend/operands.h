#pragma once

// The arguments of kernels. Views and spans point into the back end's memory unless stated otherwise. Activations are
// f32, and their last axis is contiguous.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "plait/backend/operators/common.h"
#include "plait/backend/weight_format.h"
#include "plait/core/integers.h"
#include "plait/core/tensor.h"

namespace plait {

/// The weights of a linear layer, in a layout that only the back end knows. Unless it is gated, lowering `outputs`
/// gives the matrix of its first outputs.
struct PackedMatrix {
  /// Packing may start at any multiple of this many outputs.
  static constexpr int64_t kPackAlignment = 32;

  std::byte* data = nullptr;
  WeightFormat format = kF32Weights;
  int64_t outputs = 0;
  int64_t inputs = 0;
  bool gated = false;  // Holds two matrices of this shape: gate and up.
};

/// Fills outputs [first_output, first_output + n) of `matrix` from host memory, converting or quantizing. The first
/// call must start at output 0 and should cover many outputs, since quantizing treats them as a sample of the whole.
struct PackArgs {
  PackedMatrix matrix;
  int64_t first_output = 0;
  TensorView weights;  // [n, inputs], any float type, with either axis contiguous.
  TensorView up;       // For a gated matrix: shaped as `weights`, which are then the gate.
};

/// One output's quantised weights, with each number unpacked. weight_format.h says what they mean. Each float is a
/// value that its type in the format can hold.
struct QuantizedRow {
  /// This many bytes after the last element must be readable.
  static constexpr int64_t kPadding = WeightFormat::kLargestBlock;

  uint8_t* elements;
  float* scales;
  float* shifts;  // Zero points or minima, one for each scale.
  float* super_scales;
  float* super_minima;
};

/// Fills up to `kPackAlignment` outputs of `matrix` from host memory, on the calling thread, and rounds nothing.
struct PackQuantizedArgs {
  PackedMatrix matrix;
  int64_t first_output = 0;
  /// Of the rows. It differs from the matrix's only in that its blocks may be larger.
  WeightFormat format;
  int64_t first_input = 0;  // Where in the rows the matrix's inputs begin.
  std::span<const QuantizedRow> weights;
  std::span<const QuantizedRow> up;  // As in PackArgs.
  std::span<const int32_t> order;    // If the format has one: the input that each element of a row multiplies.
};

/// out = activation(scale·(x·Wᵀ + bias)) + residual, or when gated,
/// out = activation(scale·(x·Gᵀ + bias₀)) * scale·(x·Uᵀ + bias₁) + residual.
struct MatmulArgs {
  TensorView x;  // [rows, inputs]
  PackedMatrix weights;
  TensorView bias;  // Optional: [1, outputs], or [2, outputs] when gated. It may also have a first axis, with such a
                    // bias for each row.
  Activation activation = Activation::none;
  TensorView residual;  // Optional: [rows, outputs]. May be `out`.
  TensorView out;       // [rows, outputs]
  float scale = 1;
  int variant = 0;  // One of `Backend::matmul_variants` ways to do the work. On a CPU all give the same bits.
  /// If given, the number of rows in each of several consecutive groups. Each group has its own weights: further
  /// matrices shaped as `weights` follow the first, each starting on the next cache line. There is then no residual,
  /// and no bias but one for each row.
  std::span<const int32_t> groups;
};

/// One adapter's change to some outputs of a layer: x·downᵀ·up.
struct LowRankTerm {
  int32_t adapter;
  int64_t first_output;
  TensorView down;  // [rank, inputs]
  TensorView up;    // [rank, outputs]
  int32_t expert = 0;
};

/// Each row of `out` is the bias, plus the terms of that row's adapter. The terms of one adapter do not overlap.
struct LowRankArgs {
  TensorView x;                        // [rows, inputs]
  std::span<const int32_t> adapters;   // For each row, or -1.
  std::span<const LowRankTerm> terms;  // In host memory.
  const float* bias;                   // Optional: [outputs]
  TensorView out;                      // [rows, outputs]
  // For experts, these are as `moe_permute` has them. `adapters` is then for each token, and a row has only the terms
  // of its own expert.
  TensorView expert_ids{};
  TensorView row_of{};
};

/// out[i] = scale·table[first_row + ids[i]], or += when accumulating. Reading a packed matrix lets a tied head be
/// stored once.
struct EmbedArgs {
  PackedMatrix table;
  std::span<const int32_t> ids;
  int32_t first_row = 0;
  int32_t padding_id = -1;  // This id's row reads as zero, as do rows beyond the table.
  float scale = 1;
  bool accumulate = false;
  TensorView out;  // [ids, table.inputs]
};

/// out[i] = x[rows[i]]
struct GatherArgs {
  TensorView x;
  std::span<const int32_t> rows;
  TensorView out;
};

/// out = (x - mean) / sqrt(variance + epsilon) * gain + bias over the last axis. RMS norm takes the mean as 0.
/// A residual is added last.
struct NormArgs {
  TensorView x;     // [rows, width] or [rows, heads, width]
  TensorView gain;  // [1, width]
  TensorView bias;  // Optional: [1, width]
  bool centred = false;
  float epsilon = 0;
  TensorView out;       // May be `x`.
  TensorView residual;  // Optional: as `x`. May be `out`.
};

/// In a sequence whose length n is above `trained`, theta is multiplied by (factor·n / trained - factor + 1)^(c / (c -
/// 2)), for c rotated channels.
struct DynamicRope {
  float factor = 0;  // 0 if the RoPE is of another kind.
  float theta = 0;
  float trained = 0;
};

/// cos[t] = magnitude·cos(positions[t]·frequencies), written to both halves of the row, and likewise sin[t].
struct RopeTableArgs {
  std::span<const int32_t> positions;
  TensorView frequencies;  // [sets, rotated channels / 2]
  float magnitude = 1;
  TensorView cos;  // [tokens, rotated channels]
  TensorView sin;
  /// Optional, for each token. With a dynamic RoPE, the least length of its sequence, which also reaches to the token
  /// itself. With another, its row of `frequencies`, as far as there are any.
  std::span<const int32_t> regimes{};
  DynamicRope dynamic{};
};

/// x *= function(gate), in place. Along an axis where the gate has one entry, that entry serves all.
struct GateArgs {
  enum class Function : uint8_t { identity, sigmoid, silu };

  TensorView x;  // [rows, width]
  TensorView gate;
  Function function = Function::identity;
};

/// out = g·sigmoid(alpha·g)·(u + 1), where g = min(gate, limit) and u = clamp(up, -limit, limit).
struct ClampedSwigluArgs {
  TensorView x;                     // [rows, 2·width]. With the bias, each pair of neighbours is a gate and an up.
  TensorView bias;                  // [groups, 2·width]
  std::span<const int32_t> groups;  // As in MatmulArgs.
  float alpha;
  float limit;
  TensorView out;  // [rows, width]
};

/// Gives each token the experts with the highest logits. Their weights are the softmax over all experts, or with
/// `renormalise`, over the chosen ones.
struct RouteArgs {
  TensorView logits;  // [tokens, experts]
  bool renormalise = false;
  TensorView expert_ids;  // [tokens, top k], int32
  TensorView weights;     // [tokens, top k]
  /// If given, ids count from the start of this interval, and experts outside it get -1.
  std::optional<Interval> kept;
};

/// The ways in which routers depart from `RouteArgs`.
struct RouteRules {
  /// An expert's weight is the sigmoid of its logit, and it ranks by that plus its entry of `rank_bias`.
  bool sigmoid = false;
  const float* rank_bias = nullptr;
  /// The experts form this many equal runs. Only those in the `kept_groups` best are chosen, where a group ranks by the
  /// sum of its `group_leaders` highest ranks.
  int64_t groups = 1;
  int64_t kept_groups = 1;
  int64_t group_leaders = 1;
  float epsilon = 0;                     // Added to the sum by which weights are renormalised.
  const float* expert_scales = nullptr;  // Each expert's final weight is multiplied by its entry.
};

/// One attention's keys and values. It has `Backend::page_bytes` of each page for `Backend::page_tokens` positions, in
/// a layout that only the back end knows. They can be copied as plain bytes.
struct KvPages {
  static constexpr int64_t kMaxHeadDim = 576;

  std::byte* data = nullptr;  // In page 0, on a cache line.
  int64_t stride = 0;         // In bytes, from one page to the next: a whole number of cache lines.
  DType dtype = DType::f32;   // A float type, or int8 with a scale for each key and each value.
  int64_t heads = 0;
  int64_t head_dim = 0;
};

struct PageCopy {
  int32_t source;
  int32_t destination;
};

/// Writes token t to slot `slots[t] % page_tokens` of page `slots[t] / page_tokens`. A page fills from its first slot.
struct StoreKvArgs {
  TensorView keys;    // [tokens, heads, head_dim]
  TensorView values;  // [tokens, heads, head_dim]
  std::span<const int32_t> slots;
  KvPages pages;
};

/// One sequence of a ragged batch. Its queries are its last `queries` positions.
struct BatchedSequence {
  int32_t first_query;  // Its first row in the batch.
  int32_t queries;
  int32_t length;      // Cached positions, the queries' own included.
  int32_t first_page;  // Where its pages start in the block table.
  /// Every query sees at least this many first positions. If that covers the whole length, there may be any number of
  /// queries.
  int32_t bidirectional = 0;
};

/// Softmax attention over cached keys and values. Query head h reads KV head h / (query heads / KV heads).
/// score_rules.h gives the order in which the options change a score.
struct AttentionArgs {
  /// This many entries at each end of a row of `position_bias` must be equal.
  static constexpr int64_t kBiasMargin = 32;

  TensorView queries;  // [tokens, query heads, head_dim]
  KvPages pages;
  std::span<const BatchedSequence> sequences;
  /// Indexed by `first_page` plus a page's number within its sequence. A page may be -1 if none of the sequence's
  /// queries in this call sees a key of it. Kernels then neither read nor prefetch through that entry.
  std::span<const int32_t> block_table;
  float scale = 1;
  int64_t window = 0;  // Position q sees keys q - window < k <= q. 0 means all up to q.
  TensorView out;      // As `queries`.
  /// Optional: [query heads, 2·reach + 1]. Entry reach + clamp(k - q, -reach, reach) is added to the scaled score.
  TensorView position_bias;
  /// Upper bounds on any sequence's `queries` and `length`, by which a GPU divides the work.
  int64_t most_queries = 0;
  int64_t longest = 0;
  float softcap = 0;             // If not 0, a scaled score becomes softcap·tanh(score / softcap), before biases.
  const float* sinks = nullptr;  // Optional: [query heads]. One more score in the softmax's denominator.
  const float* alibi_slopes = nullptr;  // Optional: [query heads]. slope·|k - q| is taken from the score.
};

/// A change to one token's score. Every score processor is expressed as a few such edits.
struct ScoreEdit {
  enum class Kind : uint8_t {
    add,       // score += amount
    penalise,  // A negative score is multiplied by amount, any other divided by it.
    set,       // score = amount
    ban_all,   // Every token scores -inf.
  };

  /// Only `set` lifts a ban, and no edit makes a score +inf. `ban_all` is left to the caller.
  constexpr float applied_to(float score) const {
    if (kind == Kind::set) return amount;
    if (score == -std::numeric_limits<float>::infinity()) return score;
    const float changed = kind == Kind::add ? score + amount : score < 0 ? score * amount : score / amount;
    return std::min(changed, std::numeric_limits<float>::max());
  }

  int32_t token;
  Kind kind;
  float amount;
};

/// A mask has a bit for each token, from the lowest bit of its first word up.
constexpr int64_t mask_words(int64_t vocabulary) { return (vocabulary + 31) / 32; }
constexpr uint32_t mask_bit(int64_t token) { return uint32_t{1} << (token % 32); }

/// How to choose a token from one row of logits.
struct Selection {
  enum class Rule : uint8_t { best, sample, given };
  static constexpr int32_t kNoMask = -1;

  Rule rule = Rule::best;
  int32_t given_token = 0;
  int32_t first_edit = 0;  // The range of `SelectArgs::edits` to apply, in order.
  int32_t edits = 0;
  bool renormalise = false;  // Report the probability after processing, not the model's own.
  float temperature = 1;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  double draw = 0;         // Uniform in [0, 1).
  int32_t mask = kNoMask;  // The row of `SelectArgs::masks` that says which tokens may be chosen.

  int32_t first_choice = 0;  // The index of this row's first entry in `SelectArgs::choices`.
  /// For beam search: how many different tokens to choose, best first or in the order drawn. Edits then apply to
  /// log-probabilities, and choices report the processed log-probabilities. Draws are ranked by the processed value
  /// plus `gumbel_noise`.
  int32_t candidates = 0;
  int32_t min_kept = 1;  // At least this many tokens survive top-k, top-p and min-p.
  /// How many of the model's likeliest tokens to report after the chosen ones, whatever the mask and the edits.
  int32_t alternatives = 0;

  constexpr int32_t chosen() const { return candidates > 0 ? candidates : 1; }
  constexpr int32_t choices() const { return chosen() + alternatives; }
  constexpr bool changes_scores() const { return edits > 0 || mask != kNoMask; }
  constexpr const uint32_t* mask_in(const uint32_t* masks, int64_t vocabulary) const {
    return mask == kNoMask ? nullptr : masks + mask * mask_words(vocabulary);
  }
  /// 0 means all.
  constexpr int32_t kept_by_top_k() const { return top_k > 0 ? std::max(top_k, min_kept) : 0; }
};

struct Choice {
  /// The logits hold NaN or infinity.
  static constexpr int32_t kNotFinite = -1;
  /// The edits left no token, or no further candidate, with a finite score.
  static constexpr int32_t kAllBanned = -2;

  int32_t token;
  float log_prob;
};

struct SelectArgs {
  TensorView logits;  // [rows, vocabulary]
  std::span<const Selection> selections;
  std::span<const ScoreEdit> edits;
  std::span<Choice> choices;
  std::span<const uint32_t> masks{};  // [masks, mask_words(vocabulary)]
};

}  // namespace plait
