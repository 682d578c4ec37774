#include "plait/tables/device/device_gradients.h"

namespace plait::tables {

void DeviceGradients::reserve(Held& held, int64_t count, int64_t dim, int64_t kept) const {
  if (count <= held.rows.capacity) return;
  if (kept == 0) held = {};
  Held next{.rows = {.capacity = count + count / 2}};
  const auto carve = [&, capacity = next.rows.capacity](Carver carver) {
    next.rows = {capacity,
                 carver.take<int64_t>(capacity),
                 carver.take<uint32_t>(capacity),
                 {carver.take<float>(capacity * dim), dim}};
    return carver.bytes();
  };
  next.memory = queue_.kernels.allocate(carve(Carver()));
  carve(Carver(next.memory.data()));
  queue_.backend.copy(next.rows.ids, held.rows.ids, kept * sizeof(int64_t));
  queue_.backend.copy(next.rows.slots, held.rows.slots, kept * sizeof(uint32_t));
  queue_.backend.copy(next.rows.sums.data, held.rows.sums.data, kept * dim * sizeof(float));
  held = std::move(next);
}

IdTally DeviceGradients::stage(DeviceIds& ids, const Terms& terms, bool with_list) {
  const IdBatch& batch = ids.batch();
  std::byte* scratch = nullptr;
  queue_.lay_out(scratch_, [&](Carver& carver) {
    earlier_ = carver.take<uint32_t>(batch.count());
    scratch = carver.take<std::byte>(queue_.kernels.gradient_scratch_bytes(batch.count(), terms.dim));
  });
  // How many ids are distinct is known only afterwards. Seldom are they more than in any earlier call.
  while (true) {
    tier_.find(batch, IdSearch::Listing::all, DeviceTier::Claim::none);
    queue_.kernels.sum_gradients(batch, {terms.gradients, terms.dim, ids.weigh(terms.bags, terms.mask), terms.scale,
                                         pending_.rows, terms.adds ? count_ : 0, staged_.rows, earlier_, scratch});
    const IdTally tally = ids.read_report(with_list);
    if (tally.listed > staged_.rows.capacity) {
      reserve(staged_, tally.listed, terms.dim, 0);
      continue;
    }
    if (terms.adds && (count_ > 0 || with_list)) reserve(pending_, count_ + tally.listed, terms.dim, count_);
    if (with_list) queue_.lay_out_pinned(pinned_, [&](Carver& carver) { dropped_ = carver.take<bool>(tally.listed); });
    return tally;
  }
}

void DeviceGradients::commit(const DeviceIds& ids, const IdTally& tally, std::span<const uint32_t> dropped) {
  const auto is_absent = [&](uint32_t k) { return ids.slots()[k] == ResidentRows::kDefaultSlot; };
  const bool located = are_located() && tally.absent == std::ranges::count_if(dropped, is_absent);
  located_in_version_ = located ? tier_.version() : -1;
  if (count_ == 0 && dropped.empty()) {
    std::swap(pending_, staged_);
    count_ = tally.listed;
    return;
  }
  if (!dropped.empty()) {
    std::fill_n(dropped_, tally.listed, false);
    for (const uint32_t k : dropped) dropped_[k] = true;
  }
  IdTally* on_device = ids.batch().tally;
  queue_.kernels.merge_gradients(
      {staged_.rows, tally.listed, earlier_, dropped.empty() ? nullptr : dropped_, pending_.rows, count_, on_device});
  count_ += queue_.download(on_device, 1)[0].appended;
}

void DeviceGradients::locate(const uint32_t* slots) {
  queue_.backend.copy(pending_.rows.slots, slots, count_ * sizeof(uint32_t));
  located_in_version_ = tier_.version();
}

void DeviceGradients::move_to(Gradients& host) {
  if (count_ == 0) return;
  std::vector<Key> keys(count_);
  std::ranges::transform(queue_.download(pending_.rows.ids, count_), keys.begin(),
                         [&](int64_t id) { return codec_.of(id); });
  const RowMatrix<float> sums = host.stage(keys);
  queue_.backend.read_back(sums.data, pending_.rows.sums.data, count_ * sums.stride * sizeof(float));
  host.commit(keys, {});
  clear();
}

void DeviceGradients::take_from(Gradients& host, int64_t dim) {
  const int64_t count = std::ssize(host.keys());
  if (count == 0) return;
  reserve(pending_, count, dim, 0);
  queue_.upload<int64_t>(pending_.rows.ids, codec_.ids(host.keys()));
  queue_.backend.copy(pending_.rows.sums.data, host.sums().data, count * dim * sizeof(float));
  count_ = count;
  located_in_version_ = -1;
  host.clear();
}

}  // namespace plait::tables
