// Filling and vacating the slots of the rows on the device. No result depends on which slot a row gets.

#include "plait/backend/cuda/kernels/tables/rows.h"

namespace plait::cuda {
namespace {

PLAIT_DEVICE void add_to_index(const ResidentRows& rows, int64_t id, uint32_t slot) {
  CellProbe probe(rows.cells, rows.cell_count, hash_of_id(id, rows.salt));
  while (atomic_compare_and_swap(probe.next(), 0U, slot) != 0) {
  }
}

/// Each thread has one slot of a window, and keeps the tally of one grade of coldness.
struct SlotWindow {
  static constexpr int kGrades = ResidentRows::kCounters / 2;
  static constexpr int kThreads = kGrades;
  static constexpr int kSpared = -1;

  PLAIT_DEVICE int64_t place() const { return int64_t{block_index()} * kThreads + thread_index(); }

  PLAIT_DEVICE uint32_t slot() const {
    const int64_t unwrapped = first + place();
    return unwrapped < rows.end ? unwrapped : unwrapped - rows.end + ResidentRows::kFirstSlot;
  }

  /// The coldest rows have grade 0. Grades follow the logarithm of a row's age, which passes faster for a row that
  /// lookups have seldom read.
  PLAIT_DEVICE int grade() const {
    const uint64_t stamp = place() < window ? rows.tags[slot()].stamp : 0;
    if (stamp == 0 || stamp >= SlotTag::stamp_of(time, 0)) return kSpared;
    const uint64_t uses = stamp % (SlotTag::kMaxUses + 1);
    const float pace = uses == 1 ? 16.0F : uses == 2 ? 4.0F : 1.0F;  // An unread row has just been prefetched.
    const uint64_t last_needed = stamp / (SlotTag::kMaxUses + 1);
    const float age = static_cast<float>(time - last_needed) * pace;
    const auto eighths_of_octaves = static_cast<int>((bits_of(age) - bits_of(1.0F)) >> 20);
    return Max()(kGrades - 1 - eighths_of_octaves, 0);
  }

  ResidentRows rows;
  int64_t first;
  int64_t window;
  uint64_t time;
};

struct CountGradesKernel : SlotWindow {
  using SharedMemory = std::array<uint32_t, kGrades>;

  PLAIT_DEVICE void operator()(SharedMemory& tallies) const {
    tallies[thread_index()] = 0;
    sync_block();
    if (const int own = grade(); own != kSpared) atomic_add(&tallies[own], 1U);
    sync_block();
    if (tallies[thread_index()] > 0) atomic_add(&rows.counters[thread_index()], tallies[thread_index()]);
  }
};

/// Ranks the slots by their grades, and takes the first `count`.
struct VacateColdestKernel : SlotWindow {
  using SharedMemory = std::array<uint32_t, kGrades>;

  PLAIT_DEVICE void operator()(SharedMemory& colder) const {
    uint32_t total = 0;
    colder[thread_index()] = block_sum_before<kThreads>(rows.counters[thread_index()], total);
    sync_block();
    const int own = grade();
    if (own == kSpared || colder[own] >= count) return;
    const uint32_t rank = colder[own] + atomic_add(&rows.counters[kGrades + own], 1U);
    if (rank >= count) return;
    out[rank] = slot();
    rows.tags[slot()].stamp = 0;
  }

  int64_t count;
  uint32_t* out;
};

void clear_slot_counters(const ResidentRows& rows) {
  queue_zeros(rows.counters, ResidentRows::kCounters * sizeof(uint32_t));
}

}  // namespace

void index_slots(const ResidentRows& rows) {
  clear_slot_counters(rows);
  queue_zeros(rows.cells, rows.cell_count * sizeof(uint32_t));
  for_ids(rows.end - ResidentRows::kFirstSlot, [=] PLAIT_LAMBDA(int64_t i) {
    const uint32_t slot = ResidentRows::kFirstSlot + i;
    if (rows.tags[slot].stamp != 0) return add_to_index(rows, rows.tags[slot].id, slot);
    rows.vacant[atomic_add(rows.counters, 1U)] = slot;
  });
}

void vacate_coldest(const ResidentRows& rows, int64_t first, int64_t window, uint64_t time, int64_t count,
                    uint32_t* out) {
  clear_slot_counters(rows);
  const SlotWindow slots{rows, first, window, time};
  launch(ceil_div(window, SlotWindow::kThreads), CountGradesKernel{slots});
  launch(ceil_div(window, SlotWindow::kThreads), VacateColdestKernel{slots, count, out});
}

void vacate_slots(const ResidentRows& rows, const uint32_t* slots, int64_t count, uint32_t* out) {
  clear_slot_counters(rows);
  for_ids(count, [=] PLAIT_LAMBDA(int64_t i) {
    if (slots[i] < ResidentRows::kFirstSlot) return;
    rows.tags[slots[i]].stamp = 0;
    rows.changed[slots[i]] = false;
    out[atomic_add(rows.counters, 1U)] = slots[i];
  });
}

void list_changed_slots(const ResidentRows& rows, int64_t first, int64_t count, uint32_t* out) {
  clear_slot_counters(rows);
  for_ids(count, [=] PLAIT_LAMBDA(int64_t i) {
    if (rows.changed[first + i]) out[atomic_add(rows.counters, 1U)] = first + i;
  });
}

void pack_rows(const ResidentRows& rows, const RowParcel& parcel) {
  for_table_rows(parcel.count, [=] PLAIT_LAMBDA(int64_t k) {
    const uint32_t slot = parcel.slots[k];
    float* record = parcel.records + k * (rows.values.stride + rows.state.stride);
    copy_table_row(table_row(rows.values, slot), rows.values.stride, record);
    copy_table_row(table_row(rows.state, slot), rows.state.stride, record + rows.values.stride);
    if (first_row_column() > 0) return;
    parcel.ids[k] = rows.tags[slot].id;
    parcel.changed[k] = rows.changed[slot];
    rows.changed[slot] = false;
  });
}

void occupy_slots(const ResidentRows& rows, const RowParcel& parcel, const uint32_t* vacant, uint64_t stamp) {
  for_ids(parcel.count, [=] PLAIT_LAMBDA(int64_t k) {
    const uint32_t slot = parcel.slots[k] = vacant[k];
    const int64_t id = parcel.ids[k];
    rows.tags[slot] = {id, stamp};
    rows.changed[slot] = false;
    add_to_index(rows, id, slot);
  });
}

void unpack_rows(const ResidentRows& rows, const RowParcel& parcel) {
  for_table_rows(parcel.count, [=] PLAIT_LAMBDA(int64_t k) {
    const uint32_t slot = parcel.slots[k];
    const float* record = parcel.records + k * (rows.values.stride + rows.state.stride);
    copy_table_row(record, rows.values.stride, table_row(rows.values, slot));
    copy_table_row(record + rows.values.stride, rows.state.stride, table_row(rows.state, slot));
  });
}

}  // namespace plait::cuda
