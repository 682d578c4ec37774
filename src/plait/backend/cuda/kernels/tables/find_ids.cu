// Finding ids in the index of the rows on the device, and listing the distinct ones.

#include "plait/backend/cuda/kernels/tables/rows.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {
namespace {

/// Flipping it orders signed times as unsigned ones, of which zero is the earliest.
constexpr uint64_t kTimeSign = uint64_t{1} << 63;

struct IdFinder {
  PLAIT_DEVICE void operator()(int64_t i) const {
    if (offsets && i <= bags) read_offset(i);
    if (i >= count) return;
    const int64_t id = ids(i).index();
    const uint32_t slot = has_padding && id == padding_id ? ResidentRows::kPaddingSlot : find(id);
    batch.slots[i] = slot;
    if (search.listing == IdSearch::Listing::none) return;
    if (search.listing == IdSearch::Listing::all || slot == ResidentRows::kDefaultSlot) list(i, id, slot);
  }

  PLAIT_DEVICE void read_offset(int64_t bag) const {
    const int64_t offset = offsets(bag).index();
    const bool starts_well = bag == 0 ? offset == 0 : offset >= offsets(bag - 1).index();
    if (!starts_well || (bag == bags && offset != count)) batch.tally->has_bad_offsets = true;
    batch.starts[bag] = offset < 0 ? 0 : offset > count ? count : offset;
  }

  PLAIT_DEVICE uint32_t find(int64_t id) const {
    for (CellProbe probe(rows.cells, rows.cell_count, hash_of_id(id, rows.salt));;) {
      const uint32_t slot = *probe.next();
      if (slot == 0) return ResidentRows::kDefaultSlot;
      const SlotTag tag = rows.tags[slot];
      if (tag.id != id || tag.stamp == 0) continue;
      if (tag.stamp == search.arriving) batch.tally->met_arriving_row = true;
      if (tag.stamp < SlotTag::stamp_of(search.time, 0)) stamp(slot, tag.stamp);
      return slot;
    }
  }

  PLAIT_DEVICE void stamp(uint32_t slot, uint64_t before) const {
    const uint64_t uses = before % (SlotTag::kMaxUses + 1);
    const uint64_t after = SlotTag::stamp_of(search.time, uses < SlotTag::kMaxUses ? uses + search.uses : uses);
    if (atomic_compare_and_swap(&rows.tags[slot].stamp, before, after) == before) atomic_add(&batch.tally->stamped, 1U);
  }

  /// The first occurrence to claim a cell becomes the id's leader.
  PLAIT_DEVICE uint32_t leader_of(uint32_t i, int64_t id) const {
    for (CellProbe probe(batch.cells, batch.cell_count, hash_of_id(id, batch.salt));;) {
      uint32_t* cell = probe.next();
      uint32_t claimed = *cell;
      if (claimed == 0) claimed = atomic_compare_and_swap(cell, 0U, i + 1);
      if (claimed == 0) return i;
      if (ids(claimed - 1).index() == id) return claimed - 1;
    }
  }

  PLAIT_DEVICE void list(uint32_t i, int64_t id, uint32_t slot) const {
    const uint32_t leader = batch.leaders[i] = leader_of(i, id);
    if (leader == i) {
      batch.listed[batch.numbers[i] = atomic_add(&batch.tally->listed, 1U)] = i;
      if (slot == ResidentRows::kDefaultSlot) atomic_add(&batch.tally->absent, 1U);
    }
    if (batch.counts != nullptr) atomic_add<uint64_t>(&batch.counts[leader], occurrences ? occurrences(i).index() : 1);
    if (!times) return;
    const uint64_t time = times(i).index() ^ kTimeSign;
    for (uint64_t seen = batch.latest[leader]; seen < time;)
      seen = atomic_compare_and_swap(&batch.latest[leader], seen, time);
  }

  ResidentRows rows;
  IdBatch batch;
  IdSearch search;
  View ids = batch.ids;
  View offsets = batch.offsets;
  View occurrences = batch.occurrences;
  View times = batch.times;
  int64_t count = batch.count();
  int64_t bags = batch.bags();
  bool has_padding = batch.padding_id.has_value();
  int64_t padding_id = batch.padding_id.value_or(0);
};

}  // namespace

void find_ids(const ResidentRows& rows, const IdBatch& batch, const IdSearch& search) {
  if (search.listing != IdSearch::Listing::none) queue_zeros(batch.tally, batch.zeroed_bytes);
  for_ids(std::max(batch.count(), batch.offsets.size()), IdFinder{rows, batch, search});
}

void report_ids(const IdBatch& batch, const IdReport& report) {
  const View ids = batch.ids;
  for_ids(report.ids != nullptr ? batch.count() + 1 : 1, [=] PLAIT_LAMBDA(int64_t k) {
    if (k == 0) *report.tally = *batch.tally;
    if (report.ids == nullptr || k >= batch.tally->listed) return;
    const uint32_t leader = batch.listed[k];
    report.ids[k] = ids(leader).index();
    report.slots[k] = batch.slots[leader];
    if (report.counts != nullptr) report.counts[k] = static_cast<int64_t>(batch.counts[leader]);
    if (report.times != nullptr) report.times[k] = static_cast<int64_t>(batch.latest[leader] ^ kTimeSign);
  });
}

void assign_slots(const IdBatch& batch, const uint32_t* slots) {
  for_ids(batch.count(), [=] PLAIT_LAMBDA(int64_t i) { batch.slots[i] = slots[batch.numbers[batch.leaders[i]]]; });
}

void mark_found(const IdBatch& batch, bool* found) {
  const uint32_t* slots = batch.slots;
  for_ids(batch.count(), [=] PLAIT_LAMBDA(int64_t i) { found[i] = slots[i] >= ResidentRows::kFirstSlot; });
}

}  // namespace plait::cuda
