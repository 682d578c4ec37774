// A block computes a tile of one group's result on tensor cores, in steps of 64 inputs. The operands of later steps
// travel to shared memory while it multiplies. Experts have few rows, so that reading their weights takes most of the
// time: a tile is tall enough for most groups, and skips the rows that a group lacks.

#include "plait/backend/cuda/kernels/moe/tiled_product.h"

#include "plait/backend/cuda/kernels/matmul/epilogue.h"
#include "plait/backend/cuda/kernels/moe/row_pieces.h"

namespace plait::cuda {
namespace {

/// Operands lie in shared memory in lines of this many elements, along their contiguous axis.
constexpr int kLineSize = 64;
constexpr int kLineVectors = kLineSize / kVectorSize;
/// The side of the squares that a warp loads from there.
constexpr int kFragmentSide = 16;
/// A tile has two halves of `kLineSize` columns. If it is gated, the second has the same columns of `up`.
constexpr int kProductColumns = 2 * kLineSize;

/// Vector v of line i is in place v ^ i % 8, so that the same vectors of eight lines are in different banks.
using OperandLine = std::array<Quad, kLineVectors>;

PLAIT_DEVICE int line_of_thread() { return thread_index() / kLineVectors; }
PLAIT_DEVICE int vector_of_thread() { return thread_index() % kLineVectors; }

/// Some rows of x, or columns of w, with all their inputs. Unless it is transposed, the inputs are contiguous.
template <bool kTransposed>
struct OperandStrip {
  /// Starts to copy the next step. What lies outside the strip reads as zero.
  template <int kLines, int kThreads>
  PLAIT_DEVICE void start_step(OperandLine* lines) {
    const int line = line_of_thread();
    const int vector = vector_of_thread();
    const bool is_live = vector * kVectorSize < (kTransposed ? extent : inputs);
    const int lines_left = is_live ? (kTransposed ? inputs : extent) - line : 0;
    Quad* to = &lines[line][vector ^ line % 8];
    PLAIT_UNROLL
    for (int i = 0; i < kLines; i += kThreads / kLineVectors)
      start_copy(to + i * kLineVectors, next + int64_t{i} * stride, i < lines_left);
    next += kTransposed ? int64_t{kLineSize} * stride : kLineSize;
    inputs -= kLineSize;
  }

  /// The fragment that starts at row or column `outer`: for x, `multiply_add`'s a, and for w, two of its b.
  template <bool kIsX>
  static PLAIT_DEVICE Quad fragment(const OperandLine* lines, int outer, int input) {
    const int lane = thread_index() % kWarp;
    outer += 8 * (kIsX ? lane / 8 % 2 : lane / 16);
    input += 8 * (kIsX ? lane / 16 : lane / 8 % 2);
    const int line = (kTransposed ? outer / kLineSize * kLineSize + input : outer) + lane % 8;
    const int vector = (kTransposed ? outer % kLineSize : input) / kVectorSize;
    return load_matrices<kTransposed>(&lines[line][vector ^ lane % 8]);
  }

  const uint16_t* next;  // This thread's first vector of the next step.
  int stride;            // From line to line.
  int extent;
  int inputs;  // That are left.
};

/// A 16-bit operand, as [group, row of x or column of w, input].
struct ProductOperand {
  explicit ProductOperand(const TensorView& tensor)
      : data(static_cast<const uint16_t*>(tensor.data)),
        strides{tensor.strides[0], tensor.strides[1], tensor.strides[2]} {}

  template <bool kTransposed>
  PLAIT_DEVICE OperandStrip<kTransposed> strip(int group, int first, int extent, int first_input, int inputs) const {
    const int64_t stride = strides[kTransposed ? 2 : 1];
    const uint16_t* corner = data + group * strides[0] + first * strides[1] + first_input * strides[2];
    return {corner + line_of_thread() * stride + vector_of_thread() * kVectorSize, static_cast<int>(stride), extent,
            inputs};
  }

  const uint16_t* data;
  std::array<int64_t, 3> strides;
};

struct ProductTile {
  int group;
  int first_row;
  int rows;
  int first_column;
  int columns;
  int first_input;
  int inputs;
};

using ProductSums = std::array<float, kProductColumns>;

/// Rows order their vectors differently, so that the lanes of a warp write to different banks. Padding them instead
/// would leave an A100 room for only one block.
PLAIT_DEVICE float& sum_in_tile(ProductSums* sums, int row, int column) {
  return sums[row][column ^ row % 4 * kVectorSize];
}

/// All that does not depend on the shape of a tile or on the layouts.
struct TiledProblem {
  explicit TiledProblem(const TiledProduct& p)
      : x(p.x.with_axis(0)),
        w(by_column(p.w)),
        up(by_column(p.up ? p.up : p.w)),
        bias(p.bias),
        up_bias(p.up_bias),
        out(p.groups_inputs() ? p.out : p.out.with_axis(0)),
        groups(p.groups),
        rows(static_cast<int>(p.x.shape[0])),
        inputs(static_cast<int>(p.x.width())),
        outputs(static_cast<int>(p.out.width())),
        tile_columns(p.up ? kLineSize : kProductColumns),
        tiles_across(static_cast<int>(ceil_div(outputs, tile_columns))),
        scale(p.scale),
        activation(p.activation),
        gated(p.up),
        has_epilogue(p.bias || gated || activation != Activation::none || scale != 1),
        stores_vectors(has_vector_rows(p.out)) {}

  static TensorView by_column(const TensorView& w) { return (w.rank == 3 ? w : w.with_axis(0)).transposed(1, 2); }

  template <int kThreads>
  PLAIT_DEVICE void apply_epilogue(ProductSums* sums, const ProductTile& tile) const {
    const int column = thread_index() % tile_columns;
    if (column >= tile.columns) return;
    const int step = kThreads / tile_columns;
    PLAIT_NO_UNROLL
    for (int row = thread_index() / tile_columns; row < tile.rows; row += step) {
      const auto biased = [&](float sum, const View& added) {
        return scale * (added ? sum + added(tile.group, tile.first_row + row, tile.first_column + column) : sum);
      };
      const float y = activate(activation, biased(sum_in_tile(sums, row, column), bias));
      sum_in_tile(sums, row, column) = gated ? y * biased(sum_in_tile(sums, row, kLineSize + column), up_bias) : y;
    }
  }

  template <class Piece, int kThreads>
  PLAIT_DEVICE void store(ProductSums* sums, const ProductTile& tile) const {
    const int across = tile_columns / Piece::kSize;
    const int column = thread_index() % across * Piece::kSize;
    if (column >= tile.columns) return;
    const int step = kThreads / across;
    PLAIT_NO_UNROLL
    for (int row = thread_index() / across; row < tile.rows; row += step) {
      Piece::store(out(tile.group, tile.first_row + row, tile.first_column + column),
                   Piece::load({&sum_in_tile(sums, row, column), 0, DType::f32}));
    }
  }

  ProductOperand x;
  ProductOperand w;
  ProductOperand up;
  View bias;
  View up_bias;
  View out;  // [group, row, column]
  GroupList groups;
  int rows;
  int inputs;
  int outputs;
  int tile_columns;
  int tiles_across;
  float scale;
  Activation activation;
  bool gated;
  bool has_epilogue;
  bool stores_vectors;
};

/// The warps form a grid. Those in one of its columns take the tile's fragments of rows in turns, and so share the work
/// of a short group evenly.
template <int kRowsOfTile, int kWarpsDownTile, int kWarpsAcrossTile, int kStepsInMemory, int kBlocks>
struct ProductShape {
  static constexpr int kRows = kRowsOfTile;
  static constexpr int kWarpsDown = kWarpsDownTile;
  static constexpr int kWarpsAcross = kWarpsAcrossTile;
  static constexpr int kStages = kStepsInMemory;
  static constexpr int kResidentBlocks = kBlocks;
};

using ShortTile = ProductShape<64, 1, 4, 3, 3>;
using TallTile = ProductShape<160, 2, 2, 2, 2>;
using SquareTile = ProductShape<128, 2, 2, 2, 2>;

/// x is transposed if, and only if, the groups are of inputs.
template <class T, class Shape, bool kTransposedX, bool kTransposedW>
struct TiledProductKernel : TiledProblem {
  static constexpr int kThreads = Shape::kWarpsDown * Shape::kWarpsAcross * kWarp;
  static constexpr int kResidentBlocks = Shape::kResidentBlocks;
  static constexpr int kRows = Shape::kRows;
  static constexpr int kStages = Shape::kStages;
  // A warp's fragments.
  static constexpr int kDown = kRows / kFragmentSide / Shape::kWarpsDown;
  static constexpr int kAcross = kProductColumns / kFragmentSide / Shape::kWarpsAcross;
  using WarpSums = std::array<std::array<std::array<float, 4>, 2 * kAcross>, kDown>;

  struct Stage {
    std::array<OperandLine, kRows> x;
    std::array<OperandLine, kProductColumns> w;
  };

  struct SharedMemory {
    union {
      std::array<Stage, kStages> stages;
      std::array<ProductSums, kRows> sums;
    };
    GroupList::Group group;
  };

  /// With groups of rows this is an upper bound, since each group, and what follows them, may end in a short band.
  void launch_all() const {
    const int64_t bands = ceil_div(rows, kRows);
    launch(tiles_across * (kTransposedX ? bands * groups.count : std::min<int64_t>(bands + groups.count, rows)), *this);
  }

  /// Tiles that have the same weights are neighbours, and so find them in the cache.
  PLAIT_DEVICE ProductTile find_tile(SharedMemory& shared) const {
    const auto bands_of = [&](int size) { return ((kTransposedX ? rows : size) + kRows - 1) / kRows; };
    const GroupList::Group group = groups.with_band<kThreads>(shared.group, block_index() / tiles_across, bands_of);
    const int index = block_index() - group.first_band * tiles_across;
    if (index >= group.bands * tiles_across) return {};
    const int row = index % group.bands * kRows;
    const int column = index / group.bands * tile_columns;
    const int columns = std::min(outputs - column, tile_columns);
    if (kTransposedX)
      return {group.index, row, std::min(rows - row, int{kRows}), column, columns, group.first_row, group.rows};
    const int height = std::min(group.rows - row, int{kRows});
    return {group.index, group.first_row + row, height, column, columns, 0, group.index < groups.count ? inputs : 0};
  }

  static PLAIT_DEVICE int row_of_fragment(int down) {
    return (down * Shape::kWarpsDown + thread_index() / kWarp / Shape::kWarpsAcross) * kFragmentSide;
  }
  static PLAIT_DEVICE int column_of_fragment(int across) {
    return (thread_index() / kWarp % Shape::kWarpsAcross * kAcross + across) * kFragmentSide;
  }

  /// Each fragment is loaded while those before it are multiplied.
  static PLAIT_DEVICE void multiply_step(WarpSums& sums, const Stage& stage, int live_rows) {
    const auto of_x = [&](int i, int input) {
      return OperandStrip<kTransposedX>::template fragment<true>(stage.x.data(), row_of_fragment(i), input);
    };
    const auto of_w = [&](int input) {
      std::array<Quad, kAcross> fragments;
      PLAIT_UNROLL
      for (int j = 0; j < kAcross; ++j)
        fragments[j] =
            OperandStrip<kTransposedW>::template fragment<false>(stage.w.data(), column_of_fragment(j), input);
      return fragments;
    };
    std::array<Quad, kAcross> next_b = of_w(0);
    std::array<Quad, kDown> a;
    PLAIT_UNROLL
    for (int i = 0; i < kDown; ++i) a[i] = of_x(i, 0);
    PLAIT_UNROLL
    for (int next = kFragmentSide; next <= kLineSize; next += kFragmentSide) {
      const std::array<Quad, kAcross> b = next_b;
      if (next < kLineSize) next_b = of_w(next);
      PLAIT_UNROLL
      for (int i = 0; i < kDown; ++i) {
        if (i > 0 && row_of_fragment(i) >= live_rows) break;
        PLAIT_UNROLL
        for (int j = 0; j < 2 * kAcross; ++j)
          multiply_add<T>(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        if (next < kLineSize) a[i] = of_x(i, next);
      }
    }
  }

  PLAIT_DEVICE WarpSums multiply(SharedMemory& shared, const ProductTile& tile) const {
    const auto of_x = [&](int skipped) {
      return x.strip<kTransposedX>(0, tile.first_row + skipped, tile.rows - skipped, tile.first_input, tile.inputs);
    };
    const auto of_w = [&](const ProductOperand& matrix, int skipped) {
      return matrix.strip<kTransposedW>(tile.group, tile.first_column + skipped, tile.columns - skipped,
                                        tile.first_input, tile.inputs);
    };
    auto left = of_w(w, 0);
    auto right = of_w(up, gated ? 0 : kLineSize);
    // Transposed, x has two halves too.
    auto upper = of_x(0);
    auto lower = of_x(kLineSize);
    const int steps = (tile.inputs + kLineSize - 1) / kLineSize;
    WarpSums sums{};
    PLAIT_NO_UNROLL
    for (int step = 1 - kStages; step < steps; ++step) {
      // After the barrier, this step has arrived, and the stage of the one before is free.
      await_copy_groups_but<kStages - 2>();
      sync_block();
      if (const int later = step + kStages - 1; later < steps) {
        Stage& stage = shared.stages[later % kStages];
        left.template start_step<kLineSize, kThreads>(&stage.w[0]);
        right.template start_step<kLineSize, kThreads>(&stage.w[kLineSize]);
        upper.template start_step<kTransposedX ? kLineSize : kRows, kThreads>(&stage.x[0]);
        if constexpr (kTransposedX) lower.template start_step<kLineSize, kThreads>(&stage.x[kLineSize]);
      }
      end_copy_group();
      if (step >= 0) multiply_step(sums, shared.stages[step % kStages], tile.rows);
    }
    return sums;
  }

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    const ProductTile tile = find_tile(shared);
    if (tile.rows <= 0) return;
    const WarpSums sums = multiply(shared, tile);
    sync_block();
    const int g = thread_index() % kWarp / 4;
    const int t = thread_index() % 4;
    PLAIT_UNROLL
    for (int i = 0; i < kDown; ++i) {
      if (row_of_fragment(i) >= tile.rows) break;
      PLAIT_UNROLL
      for (int j = 0; j < 8 * kAcross; ++j) {
        sum_in_tile(shared.sums.data(), row_of_fragment(i) + g + j % 4 / 2 * 8,
                    column_of_fragment(0) + j / 4 * 8 + 2 * t + j % 2) = sums[i][j / 4][j % 4];
      }
    }
    sync_block();
    if (has_epilogue && tile.group < groups.count) {
      apply_epilogue<kThreads>(shared.sums.data(), tile);
      sync_block();
    }
    stores_vectors ? store<OneVector, kThreads>(shared.sums.data(), tile)
                   : store<OneElement, kThreads>(shared.sums.data(), tile);
  }
};

template <class T, class Shape>
void launch_for_rows(const TiledProblem& problem, bool transposed_w) {
  transposed_w ? TiledProductKernel<T, Shape, false, true>{problem}.launch_all()
               : TiledProductKernel<T, Shape, false, false>{problem}.launch_all();
}

template <class T>
void launch_tiles(const TiledProduct& product) {
  const TiledProblem problem(product);
  if (product.groups_inputs()) return TiledProductKernel<T, SquareTile, true, true>{problem}.launch_all();
  const bool transposed_w = !has_vector_rows(product.w.transposed(1, 2));
  problem.rows <= int64_t{ShortTile::kRows} * 3 / 4 * problem.groups.count
      ? launch_for_rows<T, ShortTile>(problem, transposed_w)
      : launch_for_rows<T, TallTile>(problem, transposed_w);
}

}  // namespace

void tiled_product(const TiledProduct& product) {
  if (product.out.size() == 0) return;
  product.x.dtype == DType::bf16 ? launch_tiles<Bf16>(product) : launch_tiles<F16>(product);
}

}  // namespace plait::cuda
