#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "plait/core/buffer.h"
#include "plait/core/function_ref.h"
#include "plait/tables/index/keys.h"

namespace plait::tables {

enum class EntryKind : uint8_t { none, counted, in_memory, on_disk };

/// What is known of one id, in 12 bytes.
struct [[gnu::packed, gnu::aligned(4)]] Entry {
  bool has_row() const { return kind >= EntryKind::in_memory; }

  EntryKind kind : 6;
  bool changed : 1;  // Since the last save.
  bool saved : 1;    // The last save has this id.
  /// The key without its top byte, which picks its segment.
  uint64_t key_suffix : 56;
  /// Depending on `kind`: a count, a slot in memory or a record on disk.
  uint32_t place;
};

static_assert(sizeof(Entry) == 12);

/// A hash table of entries, each optionally with a score for eviction.
///
/// The table is 256 segments that grow independently and at different sizes, so no insertion moves more than a 256th of
/// the entries, and the table stays nearly full. A segment uses open addressing in descending order of keys: a search
/// for a missing key ends as early as one for a present key, and growing is one sequential pass. Threads may insert
/// into different segments at once.
class Index {
 public:
  static constexpr int kSegments = 256;
  static constexpr int segment_of(Key key) { return static_cast<int>(key >> 56); }

  explicit Index(bool has_scores = false) : has_scores_(has_scores) {}

  /// Returns null if the key is missing. An entry stays where it is until the next insertion or erasure.
  Entry* find(Key key) const {
    Entry* entry = segments_[segment_of(key)].seek(key & kSuffixMask);
    return entry->key_suffix == (key & kSuffixMask) && entry->kind != EntryKind::none ? entry : nullptr;
  }

  /// Calls `use(i, entry or null)` for each key, with many reads of memory under way.
  template <class Use>
  void find_each(std::span<const Key> keys, const Use& use) const {
    // The reads start in bursts, since the CPU overlaps page walks only if their instructions are close together.
    constexpr size_t kBurst = 32;
    for (size_t first = 0, fetched = 0; first < keys.size(); first += kBurst) {
      for (; fetched < std::min(first + 2 * kBurst, keys.size()); ++fetched) fetch(keys[fetched]);
      for (size_t i = first; i < std::min(first + kBurst, keys.size()); ++i) use(i, find(keys[i]));
    }
  }

  /// The key must be missing.
  Entry& insert(Key key, EntryKind kind, uint32_t place);

  bool has_scores() const { return has_scores_; }
  int64_t& score(Key key, const Entry& entry) const {
    const IndexSegment& segment = segments_[segment_of(key)];
    return segment.scores[&entry - segment.entries];
  }

  /// Calls `visit(key, entry, score or 0)` for each entry of one segment.
  template <class Visit>
  void for_each(int number, const Visit& visit) const {
    const IndexSegment& segment = segments_[number];
    for (int64_t i = 0; i < segment.length; ++i) {
      Entry& entry = segment.entries[i];
      if (entry.kind != EntryKind::none)
        visit(Key(number) << 56 | entry.key_suffix, entry, has_scores_ ? segment.scores[i] : 0);
    }
  }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int number = 0; number < kSegments; ++number) for_each(number, visit);
  }

  /// Erases the entries of one segment whose kind has been set to none.
  void close_gaps(int number);

  int64_t size() const;
  int64_t capacity() const;
  int64_t bytes() const;

 private:
  static constexpr uint64_t kSuffixMask = (uint64_t{1} << 56) - 1;

  struct alignas(64) IndexSegment {
    int64_t home(uint64_t key_suffix) const { return part_of(~(key_suffix << 8), homes); }

    /// The entry of a key, or the position where it belongs. A segment's last entry is always empty.
    Entry* seek(uint64_t key_suffix) const {
      Entry* entry = entries + home(key_suffix);
      while (entry->key_suffix > key_suffix) ++entry;
      return entry;
    }

    static inline Entry nothing{};

    Entry* entries = &nothing;
    int64_t* scores = nullptr;
    int64_t homes = 0;
    int64_t length = 0;  // The home positions, and room for entries that spill past them.
    int64_t size = 0;
    Buffer memory;
  };

  [[gnu::always_inline]] void fetch(Key key) const {
    const IndexSegment& segment = segments_[segment_of(key)];
    const Entry* home = segment.entries + segment.home(key & kSuffixMask);
    __builtin_prefetch(home);
    __builtin_prefetch(reinterpret_cast<const char*>(home) + 4 * sizeof(Entry));
    asm volatile("");  // Without this, GCC takes the function for one that does nothing.
  }

  double max_load() const;
  int64_t homes_for(int number, int64_t size) const;
  void rebuild(IndexSegment& segment, int64_t homes) const;

  bool has_scores_;
  std::array<IndexSegment, kSegments> segments_;
};

}  // namespace plait::tables
