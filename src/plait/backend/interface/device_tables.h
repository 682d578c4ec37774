#pragma once

// What the embedding tables need of a device whose memory is not the host's. Pointers are into the device's memory,
// unless they are called pinned: both sides can reach those.

#include <memory>
#include <optional>
#include <string>

#include "plait/backend/table_operands.h"
#include "plait/core/buffer.h"
#include "plait/core/tensor.h"

namespace plait {

struct NamedDevice;

/// Whose row a slot holds, and how much it has been used.
struct SlotTag {
  static constexpr uint64_t kMaxUses = 3;
  static constexpr uint64_t stamp_of(uint64_t time, uint64_t uses) { return time * (kMaxUses + 1) + uses; }

  int64_t id;
  /// The time of the last call that needed the row, and how many lookups have read it. Zero if the slot is vacant.
  uint64_t stamp;
};

/// A table's rows on the device, and their index.
struct ResidentRows {
  static constexpr uint32_t kDefaultSlot = 0;
  static constexpr uint32_t kPaddingSlot = 1;
  static constexpr uint32_t kFirstSlot = 2;
  static constexpr int64_t kCounters = 512;

  RowMatrix<float> values;
  RowMatrix<float> state;
  int64_t end = 0;  // Of the slots.
  SlotTag* tags = nullptr;
  bool* changed = nullptr;  // Whether the host's copy is out of date.
  uint32_t* vacant = nullptr;
  /// A hash table of slots, where 0 is empty. Nothing is erased: a search passes over a slot whose tag has another id.
  uint32_t* cells = nullptr;
  int64_t cell_count = 0;  // A power of two.
  uint64_t salt = 0;
  uint32_t* counters = nullptr;  // Scratch.
};

/// What the kernels of one call have found.
struct IdTally {
  uint32_t listed;
  /// Of the listed ids, those whose rows are not on the device.
  uint32_t absent;
  /// The distinct rows on the device that the call needs, if it stamps them.
  uint32_t stamped;
  uint32_t chunks;
  uint32_t appended;
  bool met_arriving_row;
  bool has_bad_offsets;
  bool has_non_finite_sum;
};

/// A call's N ids, and working memory for them.
struct IdBatch {
  TensorView ids;
  TensorView offsets;      // Optional: [B + 1]
  TensorView occurrences;  // Optional: how many times each id counts.
  TensorView times;        // Optional
  std::optional<int64_t> padding_id;

  /// `find_ids` first clears `zeroed_bytes` from `tally` on, which reach to the end of `latest`.
  IdTally* tally = nullptr;
  uint32_t* cells = nullptr;   // A hash table of leaders, plus one.
  uint64_t* counts = nullptr;  // Optional: [N], at leaders.
  uint64_t* latest = nullptr;  // The same, with `times`.
  int64_t zeroed_bytes = 0;
  int64_t cell_count = 0;
  uint64_t salt = 0;

  uint32_t* starts = nullptr;  // The offsets, each within [0, N], or null without them.
  uint32_t* slots = nullptr;   // [N]
  /// [N]: for a listed id, the one position that stands for all its occurrences. Which one it is may vary by run.
  uint32_t* leaders = nullptr;
  uint32_t* numbers = nullptr;  // [N]: at a leader, its place in `listed`.
  uint32_t* listed = nullptr;   // Leaders.

  int64_t count() const { return ids.size(); }
  int64_t bags() const { return offsets ? offsets.size() - 1 : count(); }
};

struct IdSearch {
  enum class Listing : uint8_t { none, absent, all };

  Listing listing = Listing::none;
  /// Unless zero, the rows that are found are stamped with this time, and `uses` more uses.
  uint64_t time = 0;
  uint64_t uses = 0;
  /// The stamp of rows that are still being copied to their slots.
  uint64_t arriving = 0;
};

/// Pinned. All but the tally are optional, and have an element for each listed id.
struct IdReport {
  IdTally* tally = nullptr;
  int64_t* ids = nullptr;
  uint32_t* slots = nullptr;
  int64_t* counts = nullptr;
  int64_t* times = nullptr;
};

/// As `BagSums`, for `count` bags. Without `starts`, each member is a bag.
struct PoolRowsArgs {
  RowMatrix<const float> rows;
  int64_t width = 0;
  const uint32_t* members = nullptr;
  const float* weights = nullptr;
  const uint32_t* starts = nullptr;
  int64_t count = 0;
  RowMatrix<float> out;
};

/// Rows on their way to or from the host, each as its values and then its state.
struct RowParcel {
  int64_t count = 0;
  int64_t* ids = nullptr;
  uint32_t* slots = nullptr;
  bool* changed = nullptr;
  float* records = nullptr;
};

/// A gradient for each of some distinct ids.
struct GradientRows {
  int64_t capacity = 0;
  int64_t* ids = nullptr;
  uint32_t* slots = nullptr;
  RowMatrix<float> sums;
};

/// Sums the gradients of each id of a batch that lists all its ids, in an order that depends on their positions alone.
struct SumGradientsArgs {
  RowMatrix<const float> gradients;  // Of the bags.
  int64_t width = 0;
  const float* weights = nullptr;
  float scale = 1;
  /// The sums so far, which are added to those of the same ids.
  GradientRows pending;
  int64_t pending_count = 0;
  /// In the order of the list. Ids beyond its capacity are left out.
  GradientRows out;
  /// [N]: gets each listed id's row of `pending` plus one, or else 0.
  uint32_t* earlier = nullptr;
  std::byte* scratch = nullptr;
};

/// Copies each of `count` staged gradients over its `earlier` one, or else to the end of `pending`.
struct MergeGradientsArgs {
  GradientRows staged;
  int64_t count = 0;
  const uint32_t* earlier = nullptr;
  const bool* dropped = nullptr;  // Optional, and pinned.
  GradientRows pending;
  int64_t pending_count = 0;
  IdTally* tally = nullptr;
};

/// All must be called within the back end's `run`, and act on its stream.
struct DeviceTables {
  /// These two outlast `run`, and any thread may release them.
  Buffer (*allocate)(int64_t bytes);
  Buffer (*allocate_pinned)(int64_t bytes);
  void (*zero)(void* memory, int64_t bytes);
  std::shared_ptr<void> (*make_stream)();
  std::shared_ptr<void> (*make_event)();
  void (*record_event)(void* event);
  /// Holds back the stream's later work, but not the host.
  void (*follow_event)(void* event);
  void (*await_stream)();
  /// Throws if the stream is being captured as a graph.
  void (*refuse_capture)();

  /// Gives each id its slot, and lists distinct ids.
  void (*find_ids)(const ResidentRows& rows, const IdBatch& batch, const IdSearch& search);
  void (*report_ids)(const IdBatch& batch, const IdReport& report);
  /// Gives all occurrences of the kth listed id the slot `slots[k]`.
  void (*assign_slots)(const IdBatch& batch, const uint32_t* slots);
  /// Writes whether each id has a row.
  void (*mark_found)(const IdBatch& batch, bool* found);

  /// Each id's weight in its bag: `given` or 1, or with `mean` its share, and 0 where `mask` is false.
  void (*weigh_ids)(const IdBatch& batch, const TensorView& given, bool mean, const TensorView& mask, float* weights);
  void (*pool_rows)(const PoolRowsArgs& args);
  int64_t (*gradient_scratch_bytes)(int64_t ids, int64_t width);
  void (*sum_gradients)(const IdBatch& batch, const SumGradientsArgs& args);
  void (*merge_gradients)(const MergeGradientsArgs& args);
  /// Of each gradient. One whose id has no row counts as zero.
  void (*square_gradients)(const GradientRows& gradients, int64_t count, double* squares);
  void (*apply_gradients)(const ResidentRows& rows, const GradientRows& gradients, int64_t count, float scale,
                          const UpdateRule& rule);

  /// Makes `cells` and `vacant` anew from the tags.
  void (*index_slots)(const ResidentRows& rows);
  /// Vacates the `count` coldest of `window` slots from `first` on, wrapping round, and writes them to `out`. It spares
  /// those stamped with `time`.
  void (*vacate_coldest)(const ResidentRows& rows, int64_t first, int64_t window, uint64_t time, int64_t count,
                         uint32_t* out);
  /// These two append slots to `out`, and count them in `counters[0]`.
  void (*vacate_slots)(const ResidentRows& rows, const uint32_t* slots, int64_t count, uint32_t* out);
  void (*list_changed_slots)(const ResidentRows& rows, int64_t first, int64_t count, uint32_t* out);
  /// Copies the parcel's `slots` into it. They then count as unchanged.
  void (*pack_rows)(const ResidentRows& rows, const RowParcel& parcel);
  /// Gives the parcel's `ids` the slots `vacant`, which it copies to the parcel.
  void (*occupy_slots)(const ResidentRows& rows, const RowParcel& parcel, const uint32_t* vacant, uint64_t stamp);
  void (*unpack_rows)(const ResidentRows& rows, const RowParcel& parcel);
};

/// "cpu" or "cuda:N", as `parse_device` reads it.
std::string name_of(const NamedDevice& device);

/// Null if the device's tables are the host's.
const DeviceTables* find_device_tables(Device device);

}  // namespace plait
