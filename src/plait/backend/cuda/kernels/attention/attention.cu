// Chooses attention's kernel, and splits the keys if there would be too few blocks.

#include "plait/backend/cuda/kernels/attention/attention.h"

#include <cstring>

#include "plait/backend/cuda/kernels/attention/kernels.h"
#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/loops.h"

namespace plait::cuda {
namespace {

// With fewer queries, most of a tile would be wasted.
constexpr int64_t kLeastTiledRows = 4;
constexpr int64_t kLeastFloatRows = 8;

constexpr int64_t kLeastKeysInSplit = 128;
constexpr int64_t kMaxSplits = 32;
constexpr int64_t kBlocksPerProcessor = 4;

/// `part_exp_sums` is optional, and shaped as `call.lses`. With it, a part's Σexp(score) is its entry there times exp
/// of its entry in `call.lses`.
void merge(const ops::MergeAttention& call, const TensorView& part_exp_sums) {
  const auto [batch, queries, query_heads, channels, unused, also_unused] = call.out.shape;
  const int64_t places = queries;
  const int64_t heads = query_heads;
  const int64_t width = channels;
  const int64_t parts = call.outs.shape[0];
  const int64_t part_stride = call.outs.strides[0];
  const View first_out(call.outs[0]);
  const View lses(call.lses);
  const View exp_sums(part_exp_sums);
  const View out(call.out);
  const View lse(call.lse);
  for_elements(batch * places * heads, std::max<int64_t>(width, 1), [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    const int64_t b = row / heads / places;
    const int64_t place = row / heads % places;
    const int64_t head = row % heads;
    float max_score = -kInfinity;
    PLAIT_UNROLL_SOME
    for (int64_t part = 0; part < parts; ++part) max_score = fmaxf(max_score, lses(part, b, head, place));
    float exp_sum = 0;
    float sum = 0;
    View::Element value = first_out(b, place, head, i);
    for (int64_t part = 0; part < parts; ++part, value.offset += part_stride) {
      const float part_lse = lses(part, b, head, place);
      if (part_lse == -kInfinity) continue;
      const float weight = expf(part_lse - base_for(max_score)) * (exp_sums ? exp_sums(part, b, head, place) : 1.0F);
      exp_sum += weight;
      if (i < width) sum += weight * value;
    }
    if (i < width) out(b, place, head, i).set(exp_sum == 0 ? 0 : sum / exp_sum);
    if (i == 0 && lse) lse(b, head, place).set(exp_sum == 0 ? -kInfinity : max_score + logf(exp_sum));
  });
}

AttentionKernel kernel_for(const AttentionProblem& problem) {
  const bool has_options = problem.dropout || problem.hstu;
  if (suits_tensor_cores(problem) && (has_options || problem.most_places * problem.group >= kLeastTiledRows))
    return tiled_attention(problem);
  return has_options || problem.most_places >= kLeastFloatRows ? float_attention(problem) : split_attention(problem);
}

int64_t most_keys(const StridedAttentionArgs& args) {
  int64_t most = 0;
  for (const StridedSequence& each : args.sequences) most = std::max(most, each.keys.size() + each.tail.size());
  return most;
}

HstuRules hstu_rules_of(const HstuWeights& hstu) {
  static const auto kBegins = [] {
    std::array<uint64_t, ops::HstuAttention::kMaxTimeBuckets> begins{};
    for (int bucket = 0; uint64_t& begin : begins) begin = time_bucket_begin(bucket++);
    return begins;
  }();
  uint64_t* begins = nullptr;
  if (!hstu.time_bias.empty()) {
    begins = scratch<uint64_t>(ScratchArea::second, std::ssize(kBegins));
    queue_copy(begins, kBegins.data(), sizeof kBegins);
  }
  return {.applies = true,
          .group_size = static_cast<int>(std::min<int64_t>(hstu.group_size, +kMaxAttendedTokens)),
          .multipliers = is_float(hstu.mask.dtype) ? hstu.mask : TensorView{},
          .position_bias = hstu.position_bias.data() + hstu.position_bias.size() / 2,
          .time_bias = hstu.time_bias.data(),
          .last_bucket = static_cast<int>(std::ssize(hstu.time_bias) - 1),
          .bucket_begins = begins,
          .q_times = hstu.q_times,
          .k_times = hstu.k_times};
}

}  // namespace

AttentionProblem problem_of(const StridedAttentionArgs& args) {
  const ops::Attention& call = args.call;
  const int64_t heads = call.q.values.shape[2];
  AttentionProblem problem{
      .q = call.q.values,
      .k = call.k.values,
      .v = call.v.values,
      .block_table = call.block_table,
      .page_tokens = call.k.values.shape[1],
      .heads = heads,
      .group = heads / call.k.values.shape[2],
      .rules = ScoreRules::of(args),
      .sequences = std::ssize(args.sequences),
      .dropout = {DropoutDraws::threshold(call.dropout_p), call.seed, call.offset, call.dropout_mask},
      .k_tail = args.k_tail.values,
      .v_tail = args.v_tail.values,
      .gain = 1 / (1 - call.dropout_p)};
  if (args.hstu != nullptr) {
    problem.hstu = hstu_rules_of(*args.hstu);
    problem.gain = args.hstu->scale;
    if (args.hstu->mask.dtype == DType::boolean) problem.rules.mask = args.hstu->mask;
  }
  bool alike = true;
  for (const StridedSequence& each : args.sequences) {
    problem.most_places = std::max(problem.most_places, each.query_places.size());
    alike = alike && std::memcmp(&each, args.sequences.data(), sizeof each) == 0;
    const int64_t most = std::max(each.query_places.size() * problem.group, each.key_places.end + each.tail.size());
    require(most <= kMaxAttendedTokens && each.keys.end <= kMaxAttendedTokens, "on a GPU, attention takes at most ",
            kMaxAttendedTokens, " keys, and as many queries for each KV head, got ", std::max(most, each.keys.end));
  }
  // A copy would take as long as a small call does.
  if (alike && problem.sequences > 0) {
    problem.every_sequence = args.sequences.front();
    return problem;
  }
  auto* sequences = scratch<StridedSequence>(ScratchArea::first, problem.sequences);
  queue_copy(sequences, args.sequences.data(), static_cast<int64_t>(args.sequences.size_bytes()));
  problem.strided = sequences;
  return problem;
}

void launch_attention(AttentionProblem problem, int64_t longest, const TensorView& out, const TensorView& lse,
                      AttentionKernel kernel) {
  const int64_t blocks = kernel.blocks;
  if (blocks == 0) return;
  problem.splits = std::clamp<int64_t>(
      std::min(longest / kLeastKeysInSplit, kBlocksPerProcessor * current_gpu().multiprocessors / blocks), 1,
      kMaxSplits);
  if (problem.splits == 1 || problem.hstu) {
    problem.splits = 1;
    problem.out = out;
    problem.lse = lse;
    return kernel.launch(problem);
  }

  const bool packed = out.strides[0] == 0;
  const auto distinct = [&](const TensorView& tensor) { return packed && tensor ? tensor.slice(0, 0, 1) : tensor; };
  const auto [batch, places, heads, width, unused, also_unused] = distinct(out).shape;
  const int64_t results = problem.splits * batch * places * heads;
  TensorView outs = TensorView::contiguous(scratch<float>(ScratchArea::second, results * width), DType::f32,
                                           {problem.splits, batch, places, heads, width}, Device::cuda);
  const int64_t kinds = problem.rules.bias ? 2 : 1;
  TensorView totals = TensorView::contiguous(scratch<float>(ScratchArea::third, kinds * results), DType::f32,
                                             {kinds, problem.splits, batch, heads, places}, Device::cuda);
  if (packed) outs.strides[1] = totals.strides[2] = 0;
  const TensorView lses = totals[0];
  const TensorView exp_sums = problem.rules.bias ? totals[1] : TensorView{};
  problem.out = outs[0];
  problem.out_split_stride = outs.strides[0];
  problem.lse = lses[0];
  problem.lse.strides[3] = lses.strides[0];
  if (exp_sums) {
    problem.exp_sums = problem.lse;
    problem.exp_sums.data = exp_sums.data;
  }
  kernel.launch(problem);
  merge({outs, lses, distinct(out), distinct(lse)}, exp_sums);
}

void launch_attention(const AttentionProblem& problem, int64_t longest, const TensorView& out, const TensorView& lse) {
  launch_attention(problem, longest, out, lse, kernel_for(problem));
}

void strided_attention(const StridedAttentionArgs& args) {
  launch_attention(problem_of(args), most_keys(args), args.call.out, args.call.lse);
}

void merge_attention(const ops::MergeAttention& call) { merge(call, {}); }

}  // namespace plait::cuda
