// The methods of DeviceTable for several ranks. Distinct ids travel between the hosts, which need them to route and to
// admit. Rows and gradients travel between the devices.

#include "plait/tables/device/device_table.h"
#include "plait/tables/table_impl.h"

namespace plait::tables {

void DeviceTable::lay_out_routed(int64_t own, int64_t arrived, int64_t dim) {
  queue_.lay_out(routed_.memory, [&](Carver& carver) {
    for (int64_t** each : {&routed_.ids, &routed_.counts, &routed_.times}) *each = carver.take<int64_t>(arrived);
    routed_.places = carver.take<uint32_t>(own);
    routed_.own_rows = {carver.take<float>(own * dim), dim};
    routed_.arrived_rows = {carver.take<float>(arrived * dim), dim};
  });
}

void DeviceTable::take_arrivals(std::span<const int64_t> ids, std::span<const int64_t> counts,
                                std::span<const int64_t> times) {
  lay_out_routed(std::ssize(own_ids_.keys()), std::ssize(ids), shard().options.dim);
  const auto uploaded = [&](int64_t* place, std::span<const int64_t> values) {
    queue_.upload(place, values);
    return values.empty() ? TensorView() : queue_.view_of(place, std::ssize(values));
  };
  queue_.upload(routed_.ids, ids);
  other_ids_.assign({.ids = queue_.view_of(routed_.ids, std::ssize(ids)),
                     .occurrences = uploaded(routed_.counts, counts),
                     .times = uploaded(routed_.times, times),
                     .padding_id = shard().options.padding_id},
                    !counts.empty());
}

void DeviceTable::lookup_on_ranks(const Lookup& call, const Stream& stream) {
  const Shard::Access access = call.train ? Shard::Access::train : Shard::Access::read;
  const TableImpl::Arrivals arrived = table_.route_lookup(call, [&] {
    read_lookup(call, stream);
    tier_.find(own_ids_.batch(), IdSearch::Listing::all, DeviceTier::Claim::none);
    require_good_offsets("lookup", own_ids_.batch(), own_ids_.read_report(/*with_list=*/true));
    return own_ids_.stats();
  });
  table_.agree_on_lookup([&] {
    take_arrivals(arrived.ids, arrived.counts, arrived.times);
    return prepare_lookup(other_ids_, access, DeviceTier::Claim::use);
  });
  shard().progress.latest_time = std::max(shard().progress.latest_time, arrived.latest_time);
  finish_lookup(other_ids_, access);
  if (table_.is_row_sharded()) return serve_rows(call, arrived.anyone_asks_found);
  tier_.find(own_ids_.batch(), IdSearch::Listing::none, DeviceTier::Claim::none);
  write_output(call);
}

void DeviceTable::serve_rows(const Lookup& call, bool anyone_asks_found) {
  Router& router = table_.router();
  const int64_t dim = shard().options.dim;
  const IdBatch& arrived = other_ids_.batch();
  queue_.kernels.pool_rows({tier_.rows().values, dim, arrived.slots, {}, {}, arrived.count(), routed_.arrived_rows});
  router.exchange_on_device(Router::Direction::back, routed_.arrived_rows, routed_.own_rows);
  const float* weights = own_ids_.weigh(call.bags);  // While the slots still tell which ids are padding.
  const auto assign_slots = [&](std::span<const uint32_t> slots) {
    queue_.upload(routed_.places, slots);
    queue_.kernels.assign_slots(own_ids_.batch(), routed_.places);
  };
  if (anyone_asks_found) {
    const std::vector<uint8_t> found = router.reply_found(queue_.download(arrived.slots, arrived.count()));
    std::vector<uint32_t> slots(found.size());
    std::ranges::transform(found, slots.begin(), [](uint8_t has_row) { return has_row * ResidentRows::kFirstSlot; });
    assign_slots(slots);
    if (call.found) queue_.kernels.mark_found(own_ids_.batch(), static_cast<bool*>(call.found.data));
  }
  assign_slots(router.places());
  pool(call, routed_.own_rows, weights);
}

void DeviceTable::accumulate_on_ranks(const Gradient& call, const Stream& stream) {
  Router& router = table_.router();
  const int64_t dim = shard().options.dim;
  const CallReport plans = table_.agree("accumulate", [&](CallReport& report) {
    stage_own(call, stream, /*is_routed=*/true);
    table_.plan(own_ids_.keys(), report);
  });
  const std::span<const int64_t> ids = router.send_ids(plans.counts);
  table_.agree("accumulate", [&](CallReport&) {
    take_arrivals(ids, {}, {});
    queue_.upload(routed_.places, router.order());
    queue_.kernels.pool_rows(
        {gradients_.staged(), dim, routed_.places, {}, {}, std::ssize(router.order()), routed_.own_rows});
  });
  router.exchange_on_device(Router::Direction::out, routed_.own_rows, routed_.arrived_rows);
  IdTally tally{};
  table_.agree("accumulate", [&](CallReport&) {
    tally = gradients_.stage(other_ids_, {routed_.arrived_rows, dim}, shard_reads_gradient_ids());
    table_.require_finite(!tally.has_non_finite_sum);
  });
  commit_gradients(other_ids_, tally);
}

}  // namespace plait::tables
