// Chooses attention's kernel, and splits the keys if there would be too few blocks.

#include "plait/backend/cuda/kernels/attention/attention.h"

#include "plait/backend/cuda/kernels/attention/kernels.h"
#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/loops.h"

namespace plait::cuda {
namespace {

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

}  // namespace

void launch_attention(AttentionProblem problem, int64_t longest, const TensorView& out, const TensorView& lse) {
  const int64_t rows = problem.most_places * problem.group;
  const bool tiled =
      problem.k.dtype != DType::f32 && std::max(problem.k.width, problem.v.width) <= kTiledChannels && rows >= 4;
  const int64_t blocks =
      problem.sequences * problem.heads / problem.group * (tiled ? ceil_div(rows, kTiledRows) : rows);
  if (blocks == 0) return;
  const auto kernel = tiled ? tiled_attention : split_attention;
  problem.splits = std::clamp<int64_t>(
      std::min(longest / kLeastKeysInSplit, kBlocksPerProcessor * current_gpu().multiprocessors / blocks), 1,
      kMaxSplits);
  if (problem.splits == 1) {
    problem.out = out;
    problem.lse = lse;
    return kernel(problem);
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
  kernel(problem);
  merge({outs, lses, distinct(out), distinct(lse)}, exp_sums);
}

void strided_attention(const StridedAttentionArgs& args) {
  const ops::Attention& call = args.call;
  int64_t most_places = 0;
  int64_t longest = 0;
  for (const StridedSequence& each : args.sequences) {
    most_places = std::max(most_places, each.query_places.size());
    longest = std::max(longest, each.keys.size());
  }
  auto* sequences = scratch<StridedSequence>(ScratchArea::first, std::ssize(args.sequences));
  queue_copy(sequences, args.sequences.data(), static_cast<int64_t>(args.sequences.size_bytes()));
  const int64_t heads = call.q.values.shape[2];
  launch_attention({.q = call.q.values,
                    .k = call.k.values,
                    .v = call.v.values,
                    .block_table = call.block_table,
                    .page_tokens = call.k.values.shape[1],
                    .heads = heads,
                    .group = heads / call.k.values.shape[2],
                    .rules = ScoreRules::of(args),
                    .strided = sequences,
                    .sequences = std::ssize(args.sequences),
                    .most_places = most_places},
                   longest, call.out, call.lse);
}

void merge_attention(const ops::MergeAttention& call) { merge(call, {}); }

}  // namespace plait::cuda
