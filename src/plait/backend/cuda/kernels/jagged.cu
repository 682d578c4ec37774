// Prefix sums, and moving the rows of jagged tensors.

#include <algorithm>
#include <cstring>
#include <vector>

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {
namespace {

/// A block has one row. Sums wrap around, so that an overflow can be seen in their signs.
struct RunningSumsKernel {
  static constexpr int kThreads = 256;

  PLAIT_DEVICE void operator()() const {
    const int row = block_index();
    int overflows = 0;
    ThreadBlock<kThreads>::scan(
        width, [&](int64_t i) { return static_cast<uint64_t>(x(row, i).index()); },
        [&](int64_t i, uint64_t term, uint64_t before) {
          const auto sum = static_cast<int64_t>(before + term);
          const bool wraps = static_cast<int64_t>((before ^ sum) & (term ^ sum)) < 0;
          if (wraps || (out.dtype == DType::int32 && sum != static_cast<int32_t>(sum))) overflows = 1;
          out(row, i + 1).set_index(sum);
        });
    overflows = block_reduce<kThreads>(overflows, Max());
    if (thread_index() > 0) return;
    out(row, 0).set_index(0);
    row_overflows[row] = overflows;
  }

  View x;
  View out;
  int64_t width;
  int32_t* row_overflows;
};

struct alignas(sizeof(Quad)) WidestUnit {
  Quad words;
};

/// Calls `visit` with a value of the widest type whose size divides `sizes_and_addresses`, which are joined by `|`.
template <class Visit>
constexpr void visit_copy_unit(uintptr_t sizes_and_addresses, const Visit& visit) {
  if (sizes_and_addresses % sizeof(WidestUnit) == 0) return visit(WidestUnit{});
  sizes_and_addresses % sizeof(uint32_t) == 0 ? visit(uint32_t{}) : visit(uint8_t{});
}

/// Where the innermost parts of a jagged tensor lie, in the order of its padded form.
struct JaggedParts {
  explicit JaggedParts(const ops::Jagged& call) : levels(static_cast<int>(call.offsets.size())) {
    std::vector<int64_t> all;
    count = call.dense.shape[0];
    for (int level = 0; level < levels; ++level) {
      const TensorView& own = call.offsets[level];
      starts[level] = std::ssize(all);
      extents[level] = call.dense.shape[level + 1];
      for (int64_t i = 0; i < own.size(); ++i) {
        all.push_back(index_of(own, i));
        holds_all_rows = holds_all_rows && (i == 0 || all.back() - index_of(own, i - 1) <= extents[level]);
      }
      if (level + 1 < levels) count *= extents[level];
    }
    holds_all_rows = holds_all_rows && all.back() == call.values.shape[0];
    offsets = scratch<int64_t>(ScratchArea::first, std::ssize(all));
    queue_copy(offsets, all.data(), std::ssize(all) * sizeof(int64_t));
  }

  /// The rows of the values that belong to a part. It has none if it is padding.
  PLAIT_DEVICE Interval rows_of(int64_t number) const {
    std::array<int64_t, ops::Jagged::kMaxLevels> path{};
    PLAIT_UNROLL
    for (int level = ops::Jagged::kMaxLevels - 1; level > 0; --level) {
      if (level >= levels) continue;
      path[level] = number % extents[level - 1];
      number /= extents[level - 1];
    }
    Interval inner{number, number + 1};
    PLAIT_UNROLL
    for (int level = 0; level < int{ops::Jagged::kMaxLevels}; ++level) {
      if (level >= levels) break;
      if (path[level] >= inner.size()) return {};
      const int64_t* bounds = offsets + starts[level] + inner.begin + path[level];
      inner = {bounds[0], bounds[1]};
    }
    return inner;
  }

  int levels;
  int64_t count;
  bool holds_all_rows = true;  // The padded form has a place for each row of the values.
  int64_t* offsets;
  std::array<int64_t, ops::Jagged::kMaxLevels> starts{};  // Of each level in `offsets`.
  std::array<int64_t, ops::Jagged::kMaxLevels> extents{};
};

template <class Unit>
struct JaggedMove {
  PLAIT_DEVICE void operator()(int64_t part, int64_t i) const {
    const Interval rows = parts.rows_of(part);
    Unit& padded = dense[part * part_units + i];
    if (i >= rows.size() * row_units) {
      if (to_dense) padded = padding[i % padding.size()];
    } else if (to_dense) {
      padded = values[rows.begin * row_units + i];
    } else {
      values[rows.begin * row_units + i] = padded;
    }
  }

  JaggedParts parts;
  Unit* values;
  Unit* dense;
  int64_t row_units;
  int64_t part_units;
  bool to_dense;
  std::array<Unit, sizeof(Quad) / sizeof(Unit)> padding{};
};

void move_jagged_rows(const ops::Jagged& call, bool to_dense) {
  const JaggedParts parts(call);
  const int64_t element_bytes = bit_width(call.values.dtype) / 8;
  const int64_t row_bytes = (call.values.rank == 2 ? call.values.width() : 1) * element_bytes;
  if (!to_dense && !parts.holds_all_rows) queue_zeros(call.values.data, call.values.size() * element_bytes);
  std::array<std::byte, sizeof(WidestUnit)> pattern{};
  for (size_t i = 0; call.padding && i < pattern.size(); ++i) pattern[i] = call.padding.address()[i % element_bytes];
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(call.values.data) | reinterpret_cast<uintptr_t>(call.dense.data);
  visit_copy_unit(addresses | row_bytes, [&]<class Unit>(Unit) {
    const int64_t row_units = row_bytes / sizeof(Unit);
    JaggedMove<Unit> move{parts,     static_cast<Unit*>(call.values.data),        static_cast<Unit*>(call.dense.data),
                          row_units, parts.extents[parts.levels - 1] * row_units, to_dense};
    std::memcpy(move.padding.data(), pattern.data(), pattern.size());
    if (call.dense.size() > 0) for_elements(parts.count, move.part_units, move);
  });
}

/// A block has one copy.
struct CopyPiecesKernel {
  static constexpr int kThreads = 256;
  static constexpr int64_t kMostBytes = 32 * kKiB;

  PLAIT_DEVICE void operator()() const {
    const ByteCopy piece = pieces[block_index()];
    const uintptr_t addresses = reinterpret_cast<uintptr_t>(piece.to) | reinterpret_cast<uintptr_t>(piece.from);
    visit_copy_unit(addresses | piece.bytes, [&](auto unit) {
      using Unit = decltype(unit);
      ThreadBlock<kThreads>::each(
          piece.bytes / sizeof(Unit), [&](int64_t i) { return reinterpret_cast<const Unit*>(piece.from)[i]; },
          [&](int64_t i, Unit value) { reinterpret_cast<Unit*>(piece.to)[i] = value; });
    });
  }

  const ByteCopy* pieces;
};

}  // namespace

bool running_sums(const TensorView& x, const TensorView& out) {
  std::vector<int32_t> overflows(x.shape[0]);
  auto* on_gpu = scratch<int32_t>(ScratchArea::first, x.shape[0]);
  launch(x.shape[0], RunningSumsKernel{x, out, x.width(), on_gpu});
  read_back(overflows.data(), on_gpu, std::ssize(overflows) * sizeof(int32_t));
  return std::ranges::count(overflows, 1) == 0;
}

void jagged_to_dense(const ops::Jagged& call) { move_jagged_rows(call, /*to_dense=*/true); }
void dense_to_jagged(const ops::Jagged& call) { move_jagged_rows(call, /*to_dense=*/false); }

void copy_many(std::span<const ByteCopy> copies) {
  std::vector<ByteCopy> pieces;
  for (const auto& [to, from, bytes] : copies) {
    for (int64_t done = 0; done < bytes; done += CopyPiecesKernel::kMostBytes)
      pieces.push_back({to + done, from + done, std::min(bytes - done, CopyPiecesKernel::kMostBytes)});
  }
  auto* on_gpu = scratch<ByteCopy>(ScratchArea::first, std::ssize(pieces));
  queue_copy(on_gpu, pieces.data(), std::ssize(pieces) * sizeof(ByteCopy));
  launch(std::ssize(pieces), CopyPiecesKernel{on_gpu});
}

}  // namespace plait::cuda
