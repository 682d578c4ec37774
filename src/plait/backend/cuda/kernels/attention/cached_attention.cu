// Attention on the engine's pages.

#include "plait/backend/cuda/kernels/attention/decoding_attention.h"
#include "plait/backend/cuda/kernels/kernels.h"

namespace plait::cuda {
namespace {

bool suits_decoding_kernel(const AttentionProblem& problem) {
  if (problem.k.dtype == DType::f32 || problem.k.width % kVectorSize != 0) return false;
  return problem.most_places * problem.group <= 2 * kDecodingRows || problem.k.width > kTiledChannels;
}

}  // namespace

void attention(const AttentionArgs& args) {
  const auto table = TensorView::contiguous(const_cast<int32_t*>(args.block_table.data()), DType::int32,
                                            {std::ssize(args.block_table)}, Device::cuda);
  const int64_t heads = args.queries.shape[1];
  const AttentionProblem problem{.q = args.queries.with_axis(0),
                                 .k = pool_of(args.pages, false),
                                 .v = pool_of(args.pages, true),
                                 .block_table = table.with_axis(0),
                                 .page_tokens = kPageTokens,
                                 .heads = heads,
                                 .group = heads / args.pages.heads,
                                 .rules = ScoreRules::of(args),
                                 .batched = args.sequences.data(),
                                 .sequences = std::ssize(args.sequences),
                                 .most_places = args.most_queries,
                                 .window = args.window};
  if (!suits_decoding_kernel(problem)) return launch_attention(problem, args.longest, args.out.with_axis(0), {});
  launch_attention(problem, args.longest, args.out.with_axis(0), {}, {decoding_attention, decoding_blocks(problem)});
}

}  // namespace plait::cuda
