#pragma once

// With few rows, a matmul takes as long as reading its weights. So the weights go straight from memory to registers,
// many loads at a time, and the same kernel rounds the rows and applies the whole epilogue.
//
// A block has a band of rows, which it keeps in shared memory, and a few tiles of weights. The warps of one tile take
// its steps of inputs in turns.

#include <bit>

#include "plait/backend/cuda/kernels/matmul/epilogue.h"
#include "plait/backend/cuda/kernels/matmul/float_weights.h"
#include "plait/backend/cuda/kernels/matmul/streaming_matmul.h"
#include "plait/backend/cuda/kernels/moe/group_list.h"
#include "plait/backend/cuda/kernels/vector_view.h"

namespace plait::cuda {

constexpr int kStreamingThreads = 256;
constexpr int kStreamingWarps = kStreamingThreads / kWarp;

/// Up to a kernel's number of rows, all of one group.
struct RowBand {
  int group;
  int first;
  int count;
};

/// All that does not depend on the type of the weights.
struct StreamingProblem {
  /// Divides the work, for a kernel with these bands and steps.
  StreamingProblem(const MatmulArgs& args, int band_rows, int step_inputs);

  int64_t blocks() const { return int64_t{bands} * parts * tile_runs; }

  /// All threads of a block must call it. Its count is 0 if the groups need fewer bands.
  template <int kRows>
  PLAIT_DEVICE RowBand band_in_groups(GroupList::Group& shared, int index) const {
    const GroupList::Group group =
        groups.with_band<kStreamingThreads>(shared, index, [](int size) { return (size + kRows - 1) / kRows; });
    const int before = (index - group.first_band) * kRows;
    if (group.index == groups.count) return {};
    return {group.index, group.first_row + before, std::clamp(group.rows - before, 0, +kRows)};
  }

  /// Adds up the warps' sums, which are [row tile][warp][lane_parts].
  PLAIT_DEVICE void finish(const TileSums* sums, int lane_parts, RowBand band, int first_tile, int part) const {
    const int tiles = kStreamingWarps >> turns_log2;
    const int terms = lane_parts << turns_log2;
    PLAIT_NO_UNROLL
    for (int i = thread_index(); i < band.count * tiles * kTileOutputs; i += kStreamingThreads) {
      const int weight_row = i % kTileOutputs;
      const int tile = i / kTileOutputs & (tiles - 1);
      const int within = (i / kTileOutputs << turns_log2) / kStreamingWarps;
      const int output = shape.output_of(first_tile + tile, weight_row);
      if (shape.is_up(weight_row) || output >= shape.outputs) continue;
      const TileSums* own = sums + within / kTileRows * kStreamingWarps * lane_parts + tile * terms;
      float sum = 0;
      float up_sum = 0;
      PLAIT_NO_UNROLL
      for (int term = 0; term < terms; ++term) {
        sum += own[term][within % kTileRows][weight_row];
        up_sum += own[term][within % kTileRows][weight_row ^ 8];
      }
      const int row = band.first + within;
      if (parts == 1) {
        epilogue.out(row, output).as<float>() = epilogue(row, output, sum, up_sum);
      } else {
        part_sums(part, row, output).as<float>() = sum;
        if (shape.gated) part_sums(part, row, shape.outputs + output).as<float>() = up_sum;
      }
    }
  }

  const float* x;
  int64_t x_stride;
  bool x_has_vectors;  // Whether its rows are whole, aligned vectors.
  int rows;
  const std::byte* matrices;
  int64_t matrix_bytes;
  TileShape shape;
  GroupList groups;  // It may be empty.
  Epilogue epilogue;

  int bands;           // With groups this is an upper bound, since each group may end in a short band.
  int turns_log2 = 0;  // This power of two of warps share a tile.
  int tile_runs = 0;   // How many blocks it takes to cover the tiles.
  int parts = 1;       // How many blocks divide the inputs,
  int part_steps = 0;  // each taking this many steps.
  View part_sums;
};

template <class Weights, int kRowTiles>
struct StreamingMatmulKernel : StreamingProblem {
  using Input = typename Weights::Input;
  using Sums = typename Weights::Sums;
  static constexpr int kThreads = kStreamingThreads;
  static constexpr int kResidentBlocks = kRowTiles == 1 ? Weights::kResidentBlocks : 2;
  // The first weights are on their way to the cache while the kernels ahead still run.
  static constexpr bool kAwaitsEarlierKernels = true;
  static constexpr int kStepsAhead = 2;
  static constexpr int kRows = kRowTiles * kTileRows;
  static constexpr int kStep = Weights::kStepInputs;
  /// How many inputs fit in shared memory. Rows that have more between them take several panels.
  static constexpr int kPanelInputs = (kRowTiles == 1 ? 32 : 64) * 1024 / sizeof(Input);

  struct SharedMemory {
    union {
      alignas(sizeof(Quad)) std::array<Input, kPanelInputs + kRows * Weights::kInputPadding> panel;
      std::array<std::array<std::array<TileSums, Sums::kParts>, kStreamingWarps>, kRowTiles> sums;
    };
    typename Weights::Table table;
    GroupList::Group group;
  };

  /// The part of a band's inputs that is in shared memory. Each of its rows has room for 2^`room_log2`.
  struct Panel {
    constexpr int stride() const { return (1 << room_log2) + Weights::kInputPadding; }

    Input* data;
    RowBand band;
    int first_input;
    int width;
    int room_log2;
  };

  /// Calls `keep(its place, find(its row of x, its input))` for each `kSize` of the panel's inputs. Several calls of
  /// `find` come before the first `keep`, so that their loads overlap. Past the last input, zeros are kept.
  template <int kSize, int kTogether, class Find, class Keep>
  PLAIT_DEVICE void fill_panel(const Panel& panel, const Find& find, const Keep& keep) const {
    const int end = ((panel.band.count - 1) << panel.room_log2) + panel.width;
    PLAIT_NO_UNROLL
    for (int first = thread_index() * kSize; first < end; first += kTogether * kSize * kThreads) {
      const auto for_places = [&](const auto& visit) {
        PLAIT_UNROLL
        for (int i = 0; i < kTogether; ++i) {
          const int place = first + i * kSize * kThreads;
          const int column = place & ((1 << panel.room_log2) - 1);
          if (place < end && column < panel.width) visit(i, place >> panel.room_log2, column);
        }
      };
      std::array<decltype(find(x, 0)), kTogether> found{};
      for_places([&](int i, int row, int column) {
        const int input = panel.first_input + column;
        if (input < shape.inputs) found[i] = find(x + (panel.band.first + row) * x_stride, input);
      });
      for_places([&](int i, int row, int column) { keep(panel.data + row * panel.stride() + column, found[i]); });
    }
  }

  /// Rounds inputs into the panel, in the matrix's order and times its gains.
  PLAIT_DEVICE void stage(const Panel& panel, const float* gains, const int32_t* order) const {
    if (!x_has_vectors || order != nullptr) {
      const auto find = [&](const float* row, int input) {
        return row[order != nullptr ? order[input] : input] * (gains != nullptr ? gains[input] : 1);
      };
      return fill_panel<1, 4>(panel, find, [](Input* place, float value) { *place = narrowed<Input>(value); });
    }
    const auto find = [&](const float* row, int input) {
      return std::array{load_vector(row + input), gains != nullptr ? load_vector(gains + input) : FloatVector{}};
    };
    const auto keep = [&](Input* place, const std::array<FloatVector, 2>& both) {
      const auto gained = [&](float value, float gain) { return gains != nullptr ? value * gain : value; };
      store_vector(place, map_vectors(gained, both[0], both[1]));
    };
    fill_panel<kVectorSize, kRowTiles == 1 ? 2 : 4>(panel, find, keep);
  }

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    // Blocks that read the same weights are neighbours, and so find them in the cache.
    const int band_index = block_index() % bands;
    const int part = block_index() / bands % parts;
    const int first_tile = block_index() / bands / parts * (kStreamingWarps >> turns_log2);
    RowBand band{0, band_index * kRows, std::min(rows - band_index * kRows, +kRows)};
    if (groups.count > 0) {
      await_earlier_kernels();
      band = band_in_groups<kRows>(shared.group, band_index);
      if (band.count == 0) return;
    }

    const int warp = thread_index() / kWarp;
    const int turns = 1 << turns_log2;
    const std::byte* matrix = matrices + band.group * matrix_bytes;
    const auto tile = weights.tile(matrix, std::min(first_tile + (warp >> turns_log2), shape.tiles() - 1));
    const int end = std::min((part + 1) * part_steps, (shape.inputs + kStep - 1) / kStep);
    int step = first_tile + (warp >> turns_log2) < shape.tiles() ? part * part_steps + (warp & (turns - 1)) : end;
    PLAIT_NO_UNROLL
    for (int i = 0; i < kStepsAhead && step + i * turns < end; ++i) weights.prefetch_step(tile, step + i * turns);
    if (const float* gains = weights.gains(matrix);
        gains != nullptr && block_index() * kWarp < shape.inputs && warp == 0)
      prefetch(gains + block_index() * kWarp);
    weights.template fill<kThreads>(shared.table);
    await_earlier_kernels();

    int room_log2 = std::countr_zero(unsigned{kPanelInputs});
    PLAIT_NO_UNROLL
    while (band.count << room_log2 > kPanelInputs || 1 << (room_log2 - 1) >= part_steps * kStep) --room_log2;
    const int panel_steps = (1 << room_log2) / kStep;
    std::array<Sums, kRowTiles> sums{};
    for (int first = part * part_steps; first < end; first += panel_steps) {
      const int last = std::min(first + panel_steps, end);
      const Panel panel{shared.panel.data(), band, first * kStep, (last - first) * kStep, room_log2};
      stage(panel, weights.gains(matrix), weights.order(matrix));
      sync_block();
      PLAIT_NO_UNROLL
      for (; step < last; step += turns) {
        if (step + turns < end) weights.prefetch_step(tile, step + turns);
        weights.add(sums, weights.load(tile, step), shared.table,
                    {panel.data + (step - first) * kStep, panel.stride(), band.count});
      }
      sync_block();
    }
    PLAIT_UNROLL
    for (int r = 0; r < kRowTiles; ++r)
      sums[r].spill(shared.sums[r][warp], thread_index() % kWarp / 4, thread_index() % 4);
    sync_block();
    finish(shared.sums[0][0].data(), Sums::kParts, band, first_tile, part);
  }

  Weights weights;
};

/// The sums that the problem leaves to its caller, if any.
TensorView part_sums_of(const StreamingProblem& problem);

template <class Weights>
TensorView stream_weights(const MatmulArgs& args, const Weights& weights) {
  const auto with_row_tiles = [&]<int kRowTiles>() {
    const StreamingMatmulKernel<Weights, kRowTiles> kernel{{args, kRowTiles * kTileRows, Weights::kStepInputs},
                                                           weights};
    launch(kernel.blocks(), kernel);
    return part_sums_of(kernel);
  };
  if constexpr (sizeof(typename Weights::Input) == 2) {
    if (args.x.shape[0] > kTileRows * std::max<int64_t>(std::ssize(args.groups), 1))
      return with_row_tiles.template operator()<kBandRows / kTileRows>();
  }
  return with_row_tiles.template operator()<1>();
}

TensorView stream_quantized_weights(const MatmulArgs& args);

}  // namespace plait::cuda
