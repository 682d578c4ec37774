#include "plait/backend/cuda/kernels/tables/kernels.h"
#include "plait/backend/cuda/queue.h"

namespace plait::cuda {

extern const DeviceTables kDeviceTables{
    .allocate = allocate_lasting,
    .allocate_pinned = allocate_pinned,
    .zero = queue_zeros,
    .make_stream = make_stream,
    .make_event = make_event,
    .record_event = record_event,
    .follow_event = follow_event,
    .await_stream = await_stream,
    .refuse_capture = refuse_callers_graph,
    .find_ids = find_ids,
    .report_ids = report_ids,
    .assign_slots = assign_slots,
    .mark_found = mark_found,
    .weigh_ids = weigh_ids,
    .pool_rows = pool_rows,
    .gradient_scratch_bytes = gradient_scratch_bytes,
    .sum_gradients = sum_gradients,
    .merge_gradients = merge_gradients,
    .square_gradients = square_gradients,
    .apply_gradients = apply_gradients,
    .index_slots = index_slots,
    .vacate_coldest = vacate_coldest,
    .vacate_slots = vacate_slots,
    .list_changed_slots = list_changed_slots,
    .pack_rows = pack_rows,
    .occupy_slots = occupy_slots,
    .unpack_rows = unpack_rows,
};

}  // namespace plait::cuda
