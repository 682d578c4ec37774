#include "plait/backend/cuda/kernels/attention/attention.h"
#include "plait/backend/cuda/kernels/kernels.h"

namespace plait::cuda {

void attention(const AttentionArgs& args) {
  const auto table = TensorView::contiguous(const_cast<int32_t*>(args.block_table.data()), DType::int32,
                                            {std::ssize(args.block_table)}, Device::cuda);
  const int64_t heads = args.queries.shape[1];
  launch_attention({.q = args.queries.with_axis(0),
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
                    .window = args.window},
                   args.longest, args.out.with_axis(0), {});
}

}  // namespace plait::cuda
