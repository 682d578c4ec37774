#include "plait/backend/cuda/kernels/tables/rows.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {

void weigh_ids(const IdBatch& batch, const TensorView& given, bool mean, const TensorView& mask, float* weights) {
  const View given_weights = given;
  const View found = mask;
  const uint32_t* starts = batch.starts;
  const uint32_t* slots = batch.slots;
  for_table_rows(batch.bags(), [=] PLAIT_LAMBDA(int64_t bag) {
    const int64_t first = (starts != nullptr ? starts[bag] : bag) + first_row_column();
    const int64_t end = starts != nullptr ? starts[bag + 1] : bag + 1;
    float share = 1;
    if (mean) {
      int length = 0;
      for (int64_t i = first; i < end; i += kWarp) length += slots[i] != ResidentRows::kPaddingSlot ? 1 : 0;
      share /= static_cast<float>(Max()(warp_reduce(length, Plus()), 1));
    }
    for (int64_t i = first; i < end; i += kWarp) {
      const float weight = given_weights ? given_weights(i).as<float>() : share;
      weights[i] = weight * (found && found(i).as<uint8_t>() == 0 ? 0.0F : 1.0F);
    }
  });
}

void pool_rows(const PoolRowsArgs& args) {
  const BagTerms terms{args.rows, args.width, args.members, args.weights};
  for_table_rows(args.count, [terms, starts = args.starts, out = args.out] PLAIT_LAMBDA(int64_t bag) {
    terms.for_sums(starts != nullptr ? starts[bag] : bag, starts != nullptr ? starts[bag + 1] : bag + 1,
                   [&](int64_t column, float sum) { table_row(out, bag)[column] = sum; });
  });
}

}  // namespace plait::cuda
