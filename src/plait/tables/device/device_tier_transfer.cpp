// The methods of DeviceTier that move rows between the device and the host.

#include "plait/tables/device/device_tier.h"
#include "plait/tables/runs.h"

namespace plait::tables {
namespace {

/// Few, so that many threads share a batch's scattered rows.
constexpr int64_t kRecordsPerRun = 256;

}  // namespace

void DeviceTier::lay_out(Parcel& parcel, int64_t count) const {
  const auto carve = [&](RowParcel& side) {
    return [&](Carver& carver) {
      side = {.count = count, .slots = carver.take<uint32_t>(count)};  // First, so a smaller count keeps them.
      side.ids = carver.take<int64_t>(count);
      side.changed = carver.take<bool>(count);
      side.records = carver.take<float>(count * record_floats());
      parcel.bytes = carver.bytes();
    };
  };
  queue_.lay_out(parcel.memory, carve(parcel.on_device));
  queue_.lay_out_pinned(parcel.pinned_memory, carve(parcel.pinned));
}

void DeviceTier::fetch(std::span<const Key> keys, std::span<const uint32_t> host_slots, bool ahead) {
  const int64_t count = std::ssize(keys);
  if (count == 0) return;
  ++version_;
  const bool displaces = count > vacant_;
  if (displaces) vacate_coldest(count - vacant_);
  if (cells_used_ + count > rows_.cell_count / 2) reindex();

  const MemoryTier& host = below_->memory();
  const RowMatrix<float> records{arrivals_.pinned.records, record_floats()};
  for_runs(count, kRecordsPerRun, [&](Interval run) {
    for (int64_t k = run.begin; k < run.end; ++k) arrivals_.pinned.ids[k] = codec_.id(keys[k]);
    const int64_t dim = host.values().stride;
    host_backend().copy_rows({host.values(), dim, slice(host_slots, run), records.from(run.begin)});
    host_backend().copy_rows(
        {host.state(), host.state().stride, slice(host_slots, run), {records[run.begin] + dim, records.stride}});
  });

  // A time of their own tells rows that are still arriving from those that the search found.
  const uint64_t stamp = ahead ? SlotTag::stamp_of(++time_, 0) : SlotTag::stamp_of(time_, 1);
  arriving_stamp_ = ahead ? stamp : 0;
  vacant_ -= count;
  cells_used_ += count;
  queue_.kernels.occupy_slots(rows_, {count, arrivals_.pinned.ids, arrivals_.on_device.slots}, rows_.vacant + vacant_,
                              stamp);
  queue_.run_aside([&] {
    queue_.backend.copy(arrivals_.on_device.records, records.data, count * row_bytes());
    queue_.kernels.unpack_rows(rows_, arrivals_.on_device);
    queue_.mark_aside();
    if (displaces && has_changes_) send_departures();  // Last, since no kernel waits for them.
  });
  if (!ahead) queue_.follow_aside();
  (ahead ? prefetched_ : fetched_) += count;
}

// The cold rows come from a window that moves round the slots, so the time does not grow with the budget.
void DeviceTier::vacate_coldest(int64_t count) {
  constexpr int64_t kCandidatesPerRow = 16;
  const int64_t window = std::min(capacity(), claimed_ + vacant_ + kCandidatesPerRow * count);
  RowParcel cold = departures_.on_device;
  cold.slots = rows_.vacant + vacant_;
  queue_.kernels.vacate_coldest(rows_, ResidentRows::kFirstSlot + hand_, window, time_, count, cold.slots);
  hand_ = (hand_ + window) % capacity();
  vacant_ += count;
  if (has_changes_) queue_.kernels.pack_rows(rows_, cold);
}

void DeviceTier::send_departures() {
  queue_.backend.copy(departures_.pinned_memory.data(), departures_.memory.data(), departures_.bytes);
  unsettled_ = departures_.pinned.count;
}

void DeviceTier::settle() {
  queue_.await_aside();
  while (unsettled_ > 0) {
    const int64_t first = unsettled_ - std::clamp<int64_t>(store_.most_rows(row_bytes()), 1, unsettled_);
    write_back({first, unsettled_});
    unsettled_ = first;
  }
}

void DeviceTier::write_back(Interval records) {
  const RowParcel& parcel = departures_.pinned;
  std::vector<Key> keys;
  std::vector<const float*> rows;
  keys.reserve(records.size());
  rows.reserve(records.size());
  for (int64_t k = records.begin, floats = record_floats(); k < records.end; ++k) {
    if (!parcel.changed[k]) continue;
    keys.push_back(codec_.of(parcel.ids[k]));
    rows.push_back(parcel.records + k * floats);
  }
  below_->locate(keys, locations_);
  below_->make_resident(locations_, 0);
  below_->mark_changed(locations_);
  const RowMatrix<float> values = below_->memory().values();
  const RowMatrix<float> state = below_->memory().state();
  for_runs(std::ssize(keys), kRecordsPerRun, [&](Interval run) {
    constexpr int64_t kAhead = 8;
    for (int64_t k = run.begin; k < run.end; ++k) {
      const uint32_t coming = locations_.slots[std::min(k + kAhead, run.end - 1)];
      __builtin_prefetch(values[coming], 1);
      __builtin_prefetch(state[coming], 1);
      const uint32_t slot = locations_.slots[k];
      if (!MemoryTier::holds_row(slot)) continue;  // A sweep has evicted it since it left the device.
      std::copy_n(rows[k], values.stride, values[slot]);
      std::copy_n(rows[k] + values.stride, state.stride, state[slot]);
    }
  });
}

void DeviceTier::flush() {
  constexpr int64_t kBytesAtOnce = 16 * kMiB;
  queue_.run({}, [&] {
    queue_.on_host((has_changes_ ? capacity() : 0) * record_floats(), [&] {
      settle();
      const int64_t piece = std::max<int64_t>(kBytesAtOnce / row_bytes(), 1);
      for (int64_t first = ResidentRows::kFirstSlot; has_changes_ && first < rows_.end; first += piece) {
        const int64_t slots = std::min(piece, rows_.end - first);
        lay_out(departures_, slots);
        queue_.kernels.list_changed_slots(rows_, first, slots, departures_.on_device.slots);
        lay_out(departures_, queue_.download(rows_.counters, 1)[0]);
        queue_.kernels.pack_rows(rows_, departures_.on_device);
        queue_.run_aside([&] { send_departures(); });
        settle();
      }
      has_changes_ = false;
    });
  });
}

}  // namespace plait::tables
