#include "plait/tables/device/device_ids.h"

#include <bit>

namespace plait::tables {

void DeviceIds::assign(const IdBatch& given, bool counts) {
  const int64_t count = given.count();
  const bool timed = static_cast<bool>(given.times);
  keys_.clear();
  batch_ = given;
  batch_.salt = salt_;
  batch_.cell_count = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * count));
  queue_.lay_out(memory_, [&](Carver& carver) {
    batch_.tally = carver.take<IdTally>(1);
    batch_.cells = carver.take<uint32_t>(batch_.cell_count);
    batch_.counts = counts ? carver.take<uint64_t>(count) : nullptr;
    batch_.latest = timed ? carver.take<uint64_t>(count) : nullptr;
    batch_.zeroed_bytes = carver.bytes();
    batch_.starts = given.offsets ? carver.take<uint32_t>(given.offsets.size()) : nullptr;
    for (uint32_t** each : {&batch_.slots, &batch_.leaders, &batch_.numbers, &batch_.listed})
      *each = carver.take<uint32_t>(count);
    weights_ = carver.take<float>(count);
  });
  queue_.lay_out_pinned(pinned_, [&](Carver& carver) {
    report_ = {carver.take<IdTally>(1), carver.take<int64_t>(count), carver.take<uint32_t>(count),
               counts ? carver.take<int64_t>(count) : nullptr, timed ? carver.take<int64_t>(count) : nullptr};
  });
}

const float* DeviceIds::weigh(const Bags& bags, const TensorView& mask) {
  const bool mean = bags.offsets && bags.mode == Pooling::mean;
  if (!bags.weights && !mask && !mean) return nullptr;
  queue_.kernels.weigh_ids(batch_, bags.weights, mean, mask, weights_);
  return weights_;
}

IdTally DeviceIds::read_report(bool with_list) {
  queue_.kernels.report_ids(batch_, with_list ? report_ : IdReport{report_.tally});
  queue_.kernels.await_stream();
  const IdTally tally = *report_.tally;
  if (tally.met_arriving_row) queue_.follow_aside();
  keys_.resize(with_list ? tally.listed : 0);
  std::transform(report_.ids, report_.ids + keys_.size(), keys_.begin(),
                 [codec = codec_](int64_t id) { return codec.of(id); });
  return tally;
}

KeyStats DeviceIds::stats() const {
  return {keys_,
          {report_.counts, report_.counts != nullptr ? keys_.size() : 0},
          {report_.times, report_.times != nullptr ? keys_.size() : 0}};
}

}  // namespace plait::tables
