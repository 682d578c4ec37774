// The methods of DeviceTier that keep its slots and its share of the budget.

#include "plait/tables/device/device_tier.h"

#include <bit>

#include "plait/tables/runs.h"

namespace plait::tables {
namespace {

constexpr int64_t kMaxDeviceRows = INT32_MAX;
constexpr int64_t kMostIndexBytesPerRow = 45;
constexpr int64_t kIdsForgottenAtOnce = 65536;

static_assert(ResidentRows::kDefaultSlot == MemoryTier::kDefaultSlot &&
              ResidentRows::kPaddingSlot == MemoryTier::kPaddingSlot);

}  // namespace

DeviceTier::DeviceTier(Store& store, DeviceQueue& queue, KeyCodec codec)
    : store_(store), queue_(queue), codec_(codec) {}

DeviceTier::~DeviceTier() { std::erase(store_.device_tiers, this); }

void DeviceTier::reset(TieredRows& below) {
  if (below_ == nullptr) store_.device_tiers.push_back(this);
  below_ = &below;
  memory_ = {};  // This waits for the kernels that may still use it.
  rows_ = {};
  vacant_ = cells_used_ = hand_ = unsettled_ = 0;
  has_changes_ = false;
  ++version_;
}

void DeviceTier::release() {
  flush();
  reset(*below_);
}

DeviceStats DeviceTier::stats() const { return {capacity() - vacant_, bytes(), fetched_, prefetched_}; }

int64_t DeviceTier::most_rows() const {
  return std::min(store_.device_budget().value_or(INT64_MAX) / row_bytes(), kMaxDeviceRows);
}

const ResidentRows& DeviceTier::rows() {
  if (rows_.end == 0) grow(0);
  return rows_;
}

void DeviceTier::find(const IdBatch& batch, IdSearch::Listing listing, Claim claim) {
  queue_.kernels.find_ids(rows(), batch,
                          {.listing = listing,
                           .time = claim == Claim::none ? 0 : ++time_,
                           .uses = claim == Claim::use ? 1U : 0U,
                           .arriving = arriving_stamp_});
}

bool DeviceTier::make_room(int64_t claimed, int64_t incoming) {
  if (incoming == 0) return true;
  const int64_t needed = claimed + incoming;
  require<OutOfMemoryError>(needed <= most_rows(), "the ", needed, " distinct rows of this call need ",
                            ByteCount{needed * row_bytes()}, " (", needed * row_bytes(),
                            " bytes), but the device_memory budget is ", ByteCount{store_.device_budget().value_or(0)});
  if (incoming > vacant_ && !claim_budget(needed, incoming)) return false;
  lay_out(arrivals_, incoming);
  lay_out(departures_, std::max<int64_t>(incoming - vacant_, 0));
  claimed_ = claimed;
  return true;
}

// Tables grow into the budget as they need it. Once it is used up, the largest of the others gives its part back, if
// this call cannot do without, or if that part is many times this table's.
bool DeviceTier::claim_budget(int64_t needed, int64_t incoming) {
  constexpr int64_t kUnfairRatio = 4;
  int64_t available = store_.device_budget().value_or(INT64_MAX);
  DeviceTier* largest = nullptr;
  for (DeviceTier* other : store_.device_tiers) {
    if (other == this) continue;
    available -= other->bytes();
    if (largest == nullptr || other->bytes() > largest->bytes()) largest = other;
  }
  const int64_t allowed = std::min(available / row_bytes(), kMaxDeviceRows);
  const int64_t sufficient = std::min(capacity() - vacant_ + incoming, allowed);
  int64_t granted = std::clamp(capacity() + capacity() / 2, sufficient, allowed);
  if (largest != nullptr &&
      (granted < needed || (granted <= capacity() && largest->bytes() > kUnfairRatio * bytes()))) {
    largest->release();
    return false;
  }
  if (granted <= capacity()) return true;
  try {
    grow(granted);
    return true;
  } catch (const OutOfMemoryError& error) {
    // The device may hold the new slots, though not beside the old ones. A tenth of it stays for other work.
    const int64_t room = (queue_.backend.available_memory() + memory_.size()) / 10 * 9;
    granted = std::min(granted, room / (row_bytes() + kMostIndexBytesPerRow));
    require<OutOfMemoryError>(granted >= sufficient, error.what(),
                              "; with a device_memory that it can hold, a Storage keeps the other rows on the host");
  }
  release();
  grow(granted);
  return false;
}

void DeviceTier::grow(int64_t new_capacity) {
  const MemoryTier& host = below_->memory();
  const int64_t end = ResidentRows::kFirstSlot + new_capacity;
  ResidentRows next{.values = host.values(), .state = host.state(), .end = end, .salt = unpredictable_bits()};
  next.cell_count = static_cast<int64_t>(std::bit_ceil<uint64_t>(3 * end));
  int64_t* ids = nullptr;
  uint32_t* slots = nullptr;
  int64_t zeroed_bytes = 0;
  const auto carve = [&](Carver carver) {
    next.tags = carver.take<SlotTag>(end);
    next.changed = carver.take<bool>(end);
    zeroed_bytes = carver.bytes();
    next.values.data = carver.take<float>(end * next.values.stride);
    next.state.data = carver.take<float>(end * next.state.stride);
    next.vacant = carver.take<uint32_t>(new_capacity);
    next.cells = carver.take<uint32_t>(next.cell_count);
    next.counters = carver.take<uint32_t>(ResidentRows::kCounters);
    ids = carver.take<int64_t>(std::min(end, kIdsForgottenAtOnce));
    slots = carver.take<uint32_t>(std::min(end, kIdsForgottenAtOnce));
    return carver.bytes();
  };
  Buffer memory = queue_.kernels.allocate(carve(Carver()));
  carve(Carver(memory.data()));

  const auto keep = [&]<class T>(T* to, const T* from, int64_t count) {
    queue_.backend.copy(to, from, count * sizeof(T));
  };
  queue_.follow_aside();
  queue_.kernels.zero(memory.data(), zeroed_bytes);
  keep(next.tags, rows_.tags, rows_.end);
  keep(next.changed, rows_.changed, rows_.end);
  keep(next.values.data, rows_.values.data, rows_.end * next.values.stride);
  keep(next.state.data, rows_.state.data, rows_.end * next.state.stride);
  keep(next.values.data, host.values().data, ResidentRows::kFirstSlot * next.values.stride);
  vacant_ += new_capacity - capacity();
  memory_ = std::move(memory);
  rows_ = next;
  forgotten_ids_ = ids;
  forgotten_slots_ = slots;
  reindex();
}

void DeviceTier::reindex() {
  queue_.kernels.index_slots(rows_);
  cells_used_ = capacity() - vacant_;
}

void DeviceTier::forget(std::span<const Key> keys) {
  if (keys.empty() || vacant_ == capacity()) return;
  queue_.run({}, [&] {
    queue_.follow_aside();
    ++version_;
    const int64_t pieces = ceil_div(std::ssize(keys), std::min(rows_.end, kIdsForgottenAtOnce));
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const std::vector<int64_t> ids = codec_.ids(slice(keys, share(std::ssize(keys), pieces, piece)));
      queue_.upload<int64_t>(forgotten_ids_, ids);
      queue_.kernels.find_ids(rows_,
                              {.ids = queue_.view_of(forgotten_ids_, std::ssize(ids)), .slots = forgotten_slots_}, {});
      queue_.kernels.vacate_slots(rows_, forgotten_slots_, std::ssize(ids), rows_.vacant + vacant_);
      vacant_ += queue_.download(rows_.counters, 1)[0];
    }
  });
}

}  // namespace plait::tables
