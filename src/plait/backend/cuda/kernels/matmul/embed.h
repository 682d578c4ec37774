#pragma once

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/views.h"
#include "plait/backend/operands.h"

namespace plait::cuda {

/// `table.weight(row, place)` belongs to input `table.input_at(place)`.
template <class Table>
void embed_rows(const EmbedArgs& args, const Table& table) {
  const View out(args.out);
  for_elements(args.out, [=] PLAIT_LAMBDA(int64_t token, int64_t place) {
    const int32_t id = args.ids.data()[token];
    const int32_t row = args.first_row + id;
    const bool absent = id == args.padding_id || row < 0 || row >= args.table.outputs;
    const float value = absent ? 0 : args.scale * table.weight(row, static_cast<int>(place));
    float& result = out(token, table.input_at(static_cast<int>(place))).template as<float>();
    result = args.accumulate ? result + value : value;
  });
}

}  // namespace plait::cuda
