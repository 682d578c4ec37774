#pragma once

// The parts of attention's kernels for tensor cores, after Dao's FlashAttention-2. A block has some rows of the scores,
// whose operands stay in shared memory, and walks along their columns, fetching one tile's operands while it works on
// the tile before. Each warp has its own rows, and what must be worked out for row r is worked out by lane r.

#include "plait/backend/cuda/kernels/attention/attention.h"

namespace plait::cuda {

constexpr int kAttentionWarps = 4;
constexpr int kAttentionThreads = kAttentionWarps * kWarp;

PLAIT_DEVICE int lane_in_warp() { return static_cast<int>(static_cast<unsigned>(thread_index()) % kWarp); }
PLAIT_DEVICE int warp_in_block() { return static_cast<int>(static_cast<unsigned>(thread_index()) / kWarp); }

/// Calls `visit` with a value of the 16-bit type. Only a few steps of a kernel depend on it, and a branch around those
/// builds in half the time that a kernel for each type would.
template <class Visit>
PLAIT_DEVICE void visit_half_type(DType dtype, const Visit& visit) {
  dtype == DType::bf16 ? visit(Bf16{}) : visit(F16{});
}

PLAIT_DEVICE float widened_half(uint16_t bits, DType dtype) {
  return dtype == DType::bf16 ? widened(Bf16{bits}) : widened(F16{bits});
}

PLAIT_DEVICE Quad narrowed_vector(const FloatVector& vector, DType dtype) {
  return dtype == DType::bf16 ? narrow_vector<Bf16>(vector) : narrow_vector<F16>(vector);
}

/// 16-bit rows in shared memory. Each 8 vectors of a row are permuted by the row's number, so that the same vector of 8
/// neighbouring rows lies in different banks.
template <int kRowCount, int kChannelCount>
struct OperandTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kChannels = kChannelCount;
  static constexpr int kPanels = kChannels / 64;
  static constexpr int kWarpRows = kRows / kAttentionWarps;
  /// The size of both operands of one token.
  static constexpr int kPairBytes = 2 * kChannels * sizeof(uint16_t);
  /// A warp moves this many rows at once, with 8 lanes for each.
  static constexpr int kRowsAtOnce = 4;

  /// The vector `index + offset`, where the two have no set bit in common. Only `row` and `offset` differ by lane, so
  /// the rest folds into the instruction.
  PLAIT_DEVICE Quad* vector(int first_row, unsigned row, int index, unsigned offset) {
    const unsigned bytes = (row * 8 + (offset ^ row % 8)) * sizeof(Quad) ^ index % 8 * sizeof(Quad);
    return reinterpret_cast<Quad*>(reinterpret_cast<char*>(&vectors[(index / 8 * kRows + first_row) * 8]) + bytes);
  }

  PLAIT_DEVICE uint16_t& element(int row, int channel) {
    return reinterpret_cast<uint16_t*>(vector(0, row, channel / kVectorSize, 0))[channel % kVectorSize];
  }

  /// 16 rows by 16 channels, as the first operand of `multiply_add`, or transposed, as two second operands.
  template <bool kTransposed = false>
  PLAIT_DEVICE Quad square(int first_row, int step) {
    return load_matrices<kTransposed>(vector(first_row, lane_in_warp() % 16, 2 * step, lane_in_warp() / 16));
  }

  /// The same as two second operands, each with 8 of the rows as its columns.
  PLAIT_DEVICE Quad columns(int first_row, int step) {
    const int lane = lane_in_warp();
    return load_matrices<false>(vector(first_row, lane / 16 * 8 + lane % 8, 2 * step, lane / 8 % 2));
  }

  /// The row whose address this lane passes to `copy` and `narrow`.
  static PLAIT_DEVICE int located_row() { return warp_in_block() * kWarpRows + lane_in_warp() % kWarpRows; }

  /// Calls `use(a vector of the tile, its source, whether that exists)` for this thread's share.
  template <class Source, class Use>
  PLAIT_DEVICE void for_vectors(const Source* own, int width, const Use& use) {
    const int lane = lane_in_warp();
    PLAIT_UNROLL
    for (int pass = 0; pass < kWarpRows; pass += kRowsAtOnce) {
      const int row = pass % 8 + lane / 8;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): only numbers can be shuffled.
      const auto* source = reinterpret_cast<const Source*>(shuffle(reinterpret_cast<uintptr_t>(own), pass + lane / 8));
      PLAIT_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const int channel = 64 * panel + lane % 8 * kVectorSize;
        use(vector(pass / 8 * 8, warp_in_block() * kWarpRows + row, 8 * panel, lane % 8), source + channel,
            source != nullptr && channel < width);
      }
    }
  }

  /// Starts to copy rows that have only whole, aligned vectors. A null row becomes zeros.
  PLAIT_DEVICE void copy(const uint16_t* own, int width) {
    for_vectors(own, width,
                [](Quad* target, const uint16_t* source, bool exists) { start_copy(target, source, exists); });
  }

  /// The same for rows of f32, whose loads all come before the first store, so that they overlap.
  PLAIT_DEVICE void narrow(const float* own, int width, DType dtype) {
    std::array<FloatVector, kWarpRows / kRowsAtOnce * kPanels> wide;
    int i = 0;
    for_vectors(own, width, [&](Quad*, const float* source, bool exists) {
      wide[i++] = exists ? load_vector(source) : FloatVector{};
    });
    i = 0;
    for_vectors(own, width,
                [&](Quad* target, const float*, bool) { store_quad(target, narrowed_vector(wide[i++], dtype)); });
  }

  /// The same for any rows.
  template <class RowAt>
  PLAIT_DEVICE void gather(DType dtype, const RowAt& row_at) {
    PLAIT_NO_UNROLL
    for (int i = thread_index(); i < kRows * kChannels / kVectorSize; i += kAttentionThreads) {
      const int row = i / (kChannels / kVectorSize);
      const int index = i % (kChannels / kVectorSize);
      store_quad(vector(0, row, index, 0), narrowed_vector(row_at(row).load(index * kVectorSize), dtype));
    }
  }

  /// All threads must call this together.
  PLAIT_DEVICE void zero_non_finite(DType dtype) {
    sync_block();
    PLAIT_NO_UNROLL
    for (int i = thread_index(); i < kRows * kChannels; i += kAttentionThreads) {
      uint16_t& value = element(i / kChannels, i % kChannels);
      if (!(fabsf(widened_half(value, dtype)) < kInfinity)) value = 0;
    }
    sync_block();
  }

  alignas(128) std::array<Quad, kRows * kChannels / kVectorSize> vectors;
};

/// Where a row of sums goes, and what it is multiplied by.
struct WrittenRow {
  static constexpr int64_t kNowhere = -1;

  int64_t place;
  int head;
  float factor;
};

/// A warp's matrix of f32, in `multiply_add`'s layout. Four lanes share each row.
template <int kRows, int kColumns>
struct WarpSums {
  static constexpr int kOwnRows = kRows / 8;
  static constexpr int kOwnColumns = kColumns / 4;
  using Bits = ColumnBits<kColumns>;
  using ByOwnRow = std::array<float, kOwnRows>;
  /// A copy that loops can index. It is in local memory, which keeps rare work out of the registers and out of line.
  using Indexable = std::array<std::array<float, kOwnColumns>, kOwnRows>;
  /// The padding puts neighbouring rows in different banks of shared memory.
  using Staging = std::array<std::array<float, kColumns + kVectorSize>, 16>;

  static PLAIT_DEVICE int row_of(int r) { return 8 * r + lane_in_warp() / 4; }
  static PLAIT_DEVICE int column_of(int c) { return c / 2 * 8 + lane_in_warp() % 4 * 2 + c % 2; }

  /// This lane's `c`th entry in its `r`th row.
  PLAIT_DEVICE float& operator()(int r, int c) { return parts[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  /// Calls `visit(entry, r, c)`.
  template <class Visit>
  PLAIT_DEVICE void each(const Visit& visit) {
    PLAIT_UNROLL
    for (int c = 0; c < kOwnColumns; ++c) {
      PLAIT_UNROLL
      for (int r = 0; r < kOwnRows; ++r) visit((*this)(r, c), r, c);
    }
  }

  /// The same for the entries whose bits are clear, where lane r has the bits of row r.
  template <class Visit>
  static PLAIT_DEVICE void each_except(Bits bits, const Visit& visit) {
    PLAIT_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const Bits own = shuffle(bits, row_of(r)) >> column_of(0);
      PLAIT_UNROLL
      for (int c = 0; c < kOwnColumns; ++c) {
        if ((own & Bits{1} << (c / 2 * 8 + c % 2)) == 0) visit(r, c);
      }
    }
  }

  /// Loops over the entries whose bits are set. `visit_row(r)` returns the function to call for each `c`.
  template <class VisitRow>
  static PLAIT_DEVICE void loop_over(Bits bits, const VisitRow& visit_row) {
    PLAIT_NO_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const Bits own = shuffle(bits, row_of(r));
      const auto visit = visit_row(r);
      PLAIT_NO_UNROLL
      for (int c = 0; c < kOwnColumns; ++c) {
        if ((own >> column_of(c) & 1) != 0) visit(c);
      }
    }
  }

  PLAIT_DEVICE void copy_to(Indexable& copy) {
    each([&](float entry, int r, int c) { copy[r][c] = entry; });
  }

  PLAIT_DEVICE void copy_from(const Indexable& copy) {
    each([&](float& entry, int r, int c) { entry = copy[r][c]; });
  }

  /// Gives lane r the value that the lanes which share row r have.
  static PLAIT_DEVICE float by_lane(const ByOwnRow& values) {
    const int row = lane_in_warp() % kRows;
    float own = 0;
    PLAIT_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const float value = shuffle(values[r], row % 8 * 4);
      if (row / 8 == r) own = value;
    }
    return own;
  }

  /// Adds the products of the rows of `own` from `first_row` on with the rows of `other`.
  template <class T, class Own, class Other>
  PLAIT_DEVICE void add_products(Own& own, int first_row, Other& other) {
    PLAIT_UNROLL
    for (int step = 0; step < Own::kChannels / 16; ++step) {
      std::array<Quad, kRows / 16> a;
      PLAIT_UNROLL
      for (int m = 0; m < kRows / 16; ++m) a[m] = own.square(first_row + 16 * m, step);
      PLAIT_UNROLL
      for (int n = 0; n < kColumns / 16; ++n) add<T>(n, a, other.columns(16 * n, step));
    }
  }

  /// Adds the rows of `tile`, each with its column of the weights.
  template <class T, class Tile>
  PLAIT_DEVICE void add_weighted(const WarpSums<kRows, Tile::kRows>& weights, Tile& tile) {
    PLAIT_UNROLL
    for (int step = 0; step < Tile::kRows / 16; ++step) {
      std::array<Quad, kRows / 16> a;
      PLAIT_UNROLL
      for (int m = 0; m < kRows / 16; ++m) {
        const auto& left = weights.parts[m][2 * step];
        const auto& right = weights.parts[m][2 * step + 1];
        a[m] = narrow_vector<T>({left[0], left[1], left[2], left[3], right[0], right[1], right[2], right[3]});
      }
      PLAIT_UNROLL
      for (int n = 0; n < kColumns / 16; ++n) add<T>(n, a, tile.template square<true>(16 * step, n));
    }
  }

  PLAIT_DEVICE bool is_finite() {
    ByOwnRow zeros{};
    each([&](float entry, int r, int) { zeros[r] += 0 * entry; });
    bool finite = true;
    PLAIT_UNROLL
    for (const float zero : zeros) finite = finite && zero == 0;
    return finite;
  }

  /// Adds each NaN or infinity in a row of the tile to the rows that see it. Lane r answers `sees(that row)` for row r.
  template <class Tile, class Sees>
  PLAIT_DEVICE void add_non_finite(Tile& tile, DType dtype, const Sees& sees) {
    PLAIT_NO_UNROLL
    for (int source = 0; source < Tile::kRows; ++source) {
      const uint32_t seers = ballot(sees(source)) >> row_of(0);
      each([&](float& sum, int r, int c) {
        const float value = widened_half(tile.element(source, column_of(c)), dtype);
        if (!(fabsf(value) < kInfinity) && (seers >> 8 * r & 1) != 0) sum += value;
      });
    }
  }

  /// Writes the rows to sequence `b` of `out`, in whole vectors. Lane r describes row r.
  PLAIT_DEVICE void write(Staging& staging, const AttentionOperand& out, int64_t b, WrittenRow own) {
    const int lane = lane_in_warp();
    PLAIT_UNROLL
    for (int m = 0; m < kRows / 16; ++m) {
      PLAIT_UNROLL
      for (int r = 2 * m; r < 2 * m + 2; ++r) {
        const float factor = shuffle(own.factor, row_of(r));
        PLAIT_UNROLL
        for (int c = 0; c < kOwnColumns; c += 2)
          store_words(&staging[row_of(r % 2)][column_of(c)],
                      {bits_of(factor * (*this)(r, c)), bits_of(factor * (*this)(r, c + 1))});
      }
      sync_warp();
      PLAIT_NO_UNROLL
      for (int row = lane / 8; row < 16; row += 4) {
        const int64_t place = shuffle(own.place, 16 * m + row);
        const int head = shuffle(own.head, 16 * m + row);
        const int width = place == WrittenRow::kNowhere ? 0 : static_cast<int>(out.width);
        PLAIT_NO_UNROLL
        for (int channel = lane % 8 * kVectorSize; channel < width; channel += 8 * kVectorSize)
          out.store(load_vector(&staging[row][channel]), channel, b, place, head);
      }
      sync_warp();
    }
  }

  template <class T>
  PLAIT_DEVICE void add(int n, const std::array<Quad, kRows / 16>& a, const Quad& b) {
    PLAIT_UNROLL
    for (int m = 0; m < kRows / 16; ++m) {
      multiply_add<T>(parts[m][2 * n], a[m], b[0], b[1]);
      multiply_add<T>(parts[m][2 * n + 1], a[m], b[2], b[3]);
    }
  }

  std::array<std::array<std::array<float, 4>, kColumns / 8>, kRows / 16> parts{};
};

/// What a problem's scores need. Biases and HSTU's weights take a loop over the entries, which is several times slower.
enum class ScoreKind : uint8_t { scaled, capped, general };

inline ScoreKind score_kind_of(const AttentionProblem& problem) {
  // Beyond this, `tanh_of_powers`'s error of 2⁻²² would show in the scores.
  constexpr float kLargestQuickCap = 256;
  const ScoreRules& rules = problem.rules;
  if (problem.hstu || rules.bias || rules.alibi_slopes || rules.position_bias || !(rules.scale >= 0x1p-60F) ||
      rules.softcap > kLargestQuickCap)
    return ScoreKind::general;
  return rules.softcap != 0 ? ScoreKind::capped : ScoreKind::scaled;
}

/// tanh(x·ln 2 / 2)
PLAIT_DEVICE float tanh_of_powers(float x) { return 1 - fast_divide(2, 1 + fast_exp2(x)); }

/// The order of the blocks, each of which has one tile of the rows of one head of one sequence. A few heads run
/// together, so that their columns stay in the cache, and their longest tiles start first, so that all end together.
struct BlockOrder {
  struct Place {
    int head;  // Of all sequences.
    int tile;  // From the longest.
  };

  BlockOrder(int64_t all_heads, int64_t tiles_each, int64_t column_bytes)
      : blocks(all_heads * tiles_each), heads(static_cast<int>(all_heads)), tiles(static_cast<int>(tiles_each)) {
    constexpr int64_t kCachedBytes = 24 * kMiB;
    constexpr int64_t kLeastTogether = 16;  // Neighbouring tiles keep in step, so they still share most loads.
    const int64_t most = std::max(+kLeastTogether, kCachedBytes / std::max<int64_t>(column_bytes, 1));
    together = static_cast<int>(ceil_div(all_heads, std::max<int64_t>(ceil_div(all_heads, most), 1)));
  }

  PLAIT_DEVICE Place of(unsigned block) const {
    const unsigned first = block / (together * tiles) * together;
    const unsigned count = std::min<unsigned>(together, heads - first);
    const unsigned within = block - first * tiles;
    return {static_cast<int>(first + within % count), static_cast<int>(within / count)};
  }

  int64_t blocks;
  int heads;
  int tiles;
  int together;
};

}  // namespace plait::cuda
