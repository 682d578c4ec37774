#pragma once

// Which pairs of a query and a key are visible. Kernels work on rows and columns of the scores, where the rows are
// queries and the columns keys, or for the gradients of keys and values, the other way round.

#include <limits>

#include "plait/backend/cuda/kernels/views.h"
#include "plait/backend/score_rules.h"

namespace plait::cuda {

/// Kernels count a sequence's tokens in 32 bits.
constexpr int kMaxAttendedTokens = 1 << 30;

/// A bit for each of some neighbouring columns, from the lowest bit up.
template <int kColumns>
using ColumnBits = std::conditional_t<(kColumns > 32), uint64_t, uint32_t>;

template <int kColumns>
constexpr ColumnBits<kColumns> lowest_bits(int count) {
  using Bits = ColumnBits<kColumns>;
  return count <= 0 ? 0 : ~Bits{} >> (8 * sizeof(Bits) - (count < kColumns ? count : kColumns));
}

/// The columns that one row sees: the first `prefix`, and those from `begin` to `end`.
struct SeenColumns {
  static PLAIT_DEVICE SeenColumns among(int64_t columns, int64_t prefix, Interval window) {
    const auto inside = [&](int64_t column) { return static_cast<int>(std::clamp<int64_t>(column, 0, columns)); };
    return {inside(prefix), inside(window.begin), inside(window.end)};
  }

  PLAIT_DEVICE bool has(int column) const { return column < prefix || (begin <= column && column < end); }

  template <int kColumns>
  PLAIT_DEVICE ColumnBits<kColumns> bits(int first) const {
    const auto before = [&](int column) { return lowest_bits<kColumns>(column - first); };
    return before(prefix) | (before(end) & ~before(begin));
  }

  /// The columns that any of several rows sees. `highest` finds the greatest of the rows' values.
  template <class Highest>
  PLAIT_DEVICE Interval joined(const Highest& highest) const {
    const bool has_window = begin < end;
    const int first = -highest(prefix > 0 ? 0 : has_window ? -begin : -kMaxAttendedTokens);
    const int limit = highest(std::max(prefix, has_window ? end : 0));
    return {std::min(first, limit), limit};
  }

  int prefix = 0;
  int begin = 0;
  int end = 0;
};

/// A place is an index along the second axis of an operand.
struct AttendingSequence : Visibility {
  /// An interval that holds every key that the queries at `places` see, in softmax attention.
  PLAIT_DEVICE Interval keys_for(Interval places) const { return visible_keys(places + -first_query); }

  PLAIT_DEVICE bool has_key(int64_t j) const { return 0 <= j && j < keys; }

  PLAIT_DEVICE SeenColumns keys_of(int i) const {
    if (!has_query(i)) return {};
    const int position = first_position + i;
    if (context > 0 && position < context) return {history};
    if (group_size == 0 || position < history) return SeenColumns::among(keys, prefix, window + i);
    return {history, first_of_group(position), position + 1};
  }

  PLAIT_DEVICE SeenColumns queries_of(int j) const {
    if (!has_key(j)) return {};
    if (j < prefix) return {static_cast<int>(queries)};
    Interval seers{j + 1 - window.end, j + 1 - window.begin};
    if (group_size > 0 && j >= history) seers.end = int64_t{first_of_group(j)} + group_size - first_position;
    return SeenColumns::among(queries, context > 0 && j < history ? context - first_position : 0, seers);
  }

  PLAIT_DEVICE int first_of_group(int target) const { return target - (target - history) % group_size; }

  int64_t index = 0;
  Interval query_places;    // Padding included.
  int64_t first_query = 0;  // The place of the first live query.
  int64_t first_key = 0;
  int64_t first_page = 0;

  // For HSTU, as in `StridedSequence` and `HstuWeights`:
  int first_position = 0;
  int context = 0;
  int history = 0;
  int group_size = 0;
  int keys_before_tail = kMaxAttendedTokens;
  int64_t first_in_tail = 0;
};

/// The columns for which `holds(column)`.
template <int kColumns, class Holds>
PLAIT_DEVICE ColumnBits<kColumns> bits_where(const Holds& holds) {
  ColumnBits<kColumns> bits = 0;
  PLAIT_NO_UNROLL
  for (int first = 0; first < kColumns; first += 8) {
    uint32_t some = 0;
    PLAIT_UNROLL
    for (int i = 0; i < 8; ++i) some |= holds(first + i) ? 1 << i : 0;
    bits |= ColumnBits<kColumns>{some} << first;
  }
  return bits;
}

/// Which of the `wanted` bits are true in a run of a boolean tensor. Nothing is read beyond the highest of them.
template <int kColumns>
PLAIT_OUT_OF_LINE ColumnBits<kColumns> true_among(ColumnBits<kColumns> wanted, const uint8_t* first, int64_t stride) {
  using Bits = ColumnBits<kColumns>;
  if (wanted == 0 || stride == 0) return wanted != 0 && *first != 0 ? wanted : 0;
  if (wanted >> (kColumns - 1) != 0 && stride == 1 && reinterpret_cast<uintptr_t>(first) % sizeof(Quad) == 0) {
    Bits bits = 0;
    PLAIT_UNROLL
    for (int column = 0; column < kColumns; column += sizeof(Quad)) {
      const Quad words = load_quad(first + column);
      PLAIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        // The sum carries into the top bit of each byte that is not zero, and the product gathers those four bits.
        const uint32_t tops = (((words[i] & 0x7F7F7F7F) + 0x7F7F7F7F) | words[i]) & 0x80808080;
        bits |= Bits{tops * 0x00204081 >> 28} << (column + 4 * i);
      }
    }
    return bits & wanted;
  }
  return bits_where<kColumns>([&](int column) { return (wanted >> column & 1) != 0 && first[column * stride] != 0; });
}

}  // namespace plait::cuda
