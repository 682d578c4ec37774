#pragma once

// How matmul multiplies rows by panels, for float weights and for quantised ones. Both classes have these members:
//
//   kMaxRows, panels        the rows of a tile, and the matrix
//   spans, span_bytes       a row's inputs are prepared in so many spans, of so many bytes each
//   prepare                 writes a band's inputs as the dot instruction takes them
//   streams, stream         for a band of one tile: how many panels to read at once, and their whole products
//   add_products            for a band of several tiles: adds the products of some spans of one panel to `sums`

#include "plait/backend/cpu/kernels/matmul/blocking.h"
#include "plait/backend/cpu/kernels/matmul/integer_tile.h"
#include "plait/backend/cpu/kernels/matmul/quantize.h"
#include "plait/backend/cpu/kernels/matmul/tile.h"

namespace plait::cpu::PLAIT_ISA {

/// Rows that are prepared together. They are spread evenly over the tiles, since a tile of few rows is slow.
struct Band {
  TensorView x;
  int64_t tiles;
  std::array<Interval, kMaxBandRows / kMaxIntegerRows> rows;  // Of each tile, counted within the band.
  std::byte* inputs;
};

/// Panels that are equally far apart.
struct PanelRun {
  int64_t first;
  int64_t count;
  int64_t stride;
};

/// Where a band's work will go on, so that those weights can be prefetched.
struct NextWork {
  int64_t panel;
  int64_t span;
};

/// The sums of a tile of rows and one panel, or of a few of each.
struct StreamSums {
  const float* data;
  int64_t row_stride;
  int64_t panel_stride;
};

template <class Format>
class FloatProducts {
 public:
  static constexpr int kMaxRows = Format::kMaxRows;

  explicit FloatProducts(const PackedMatrix& matrix) : panels(matrix) {}

  int64_t spans() const { return panels.blocks; }
  static int64_t span_bytes() { return sizeof(InputBlock); }
  static int64_t streams(int64_t rows) { return max_panels<Format>(rows); }

  void prepare(const Band& band) const {
    for (const Interval rows : std::span(band.rows).first(band.tiles)) {
      for (int64_t i = 0; i < rows.size(); ++i)
        prepare_row<Format>(inputs(band, rows) + i, rows.size(), band.x.floats(rows.begin + i), band.x.shape[1]);
    }
  }

  StreamSums stream(const Band& band, PanelRun run, int64_t ahead, float* sums) const {
    constexpr int64_t kStride = int64_t{kMaxPanels} * kPanel;
    multiply<Format>({.x = inputs(band, band.rows[0]),
                      .rows = band.x.shape[0],
                      .weights = panels[run.first],
                      .blocks = panels.blocks,
                      .panels = run.count,
                      .panel_stride = run.stride * panels.blocks,
                      .sums = sums,
                      .sums_stride = kStride,
                      .upcoming = reinterpret_cast<const char*>(panels[run.first]) + ahead});
    return {sums, kStride, kPanel};
  }

  /// Every tile uses the panel while it is in the cache. `before_tile(rows)` may prefetch.
  template <class BeforeTile>
  void add_products(const Band& band, int64_t panel, Interval blocks, NextWork next, float* sums,
                    const BeforeTile& before_tile) const {
    const int64_t bytes_each = blocks.size() * int64_t{sizeof(typename Format::Block)} / band.tiles;
    for (int64_t tile = 0; tile < band.tiles; ++tile) {
      const Interval rows = band.rows[tile];
      before_tile(rows);
      multiply<Format>({.x = inputs(band, rows) + blocks.begin * rows.size(),
                        .rows = rows.size(),
                        .weights = panels[panel] + blocks.begin,
                        .blocks = blocks.size(),
                        .sums = sums + rows.begin * kPanel,
                        .sums_stride = kPanel,
                        .resume = blocks.begin > 0,
                        .upcoming = reinterpret_cast<const char*>(panels[next.panel] + next.span) + tile * bytes_each,
                        .prefetch_divisor = band.tiles});
    }
  }

  FloatPanels<Format> panels;

 private:
  using InputBlock = typename Format::InputBlock;

  /// A band is laid out [tile][block][row].
  InputBlock* inputs(const Band& band, Interval rows) const {
    return reinterpret_cast<InputBlock*>(band.inputs) + rows.begin * panels.blocks;
  }
};

class IntegerProducts {
 public:
  static constexpr int kMaxRows = kMaxIntegerRows;

  explicit IntegerProducts(const PackedMatrix& matrix) : panels(matrix), kernels_(IntegerKernels::of(panels)) {}

  int64_t spans() const { return panels.chunks; }
  int64_t span_bytes() const { return panels.chunk_groups * group_bytes(); }
  static int64_t streams(int64_t /*rows*/) { return 2; }

  void prepare(const Band& band) const {
    const int64_t width = band.x.shape[1];
    if (band.tiles == 1) return quantize_inputs(panels, band.x, {0, width}, band.inputs);
    for (const Interval rows : std::span(band.rows).first(band.tiles)) {
      const TensorView x = band.x.slice(0, rows.begin, rows.size());
      for (int64_t chunk = 0; chunk < panels.chunks; ++chunk)
        quantize_inputs(panels, x, {chunk * kChunk, std::min((chunk + 1) * kChunk, width)}, inputs(band, chunk, rows));
    }
  }

  StreamSums stream(const Band& band, PanelRun run, int64_t ahead, float* sums) const {
    const int64_t rows = band.x.shape[0];
    std::fill_n(sums, run.count * rows * kPanel, 0.0F);
    const bool takes_two = rows == 1 && run.count == 2 && kernels_.on_two_stored != nullptr;
    const auto on_stored = takes_two ? kernels_.on_two_stored : kernels_.on_stored[rows];
    const int64_t left_to_prefetch = on_stored != nullptr ? panels.header_bytes : panels.chunk_bytes;
    const int64_t stride = run.stride * panels.panel_bytes;
    UnpackedChunk unpacked;
    for (int64_t index = 0; index < panels.chunks; ++index) {
      IntegerTile tile{panels, inputs(band, index, band.rows[0]), panels.groups_in(index), sums};
      for (int64_t i = 0; i < run.count; ++i, tile.sums += rows * kPanel) {
        std::byte* const chunk = panels.chunk(run.first, index) + i * stride;
        for (int64_t at = 0; at < left_to_prefetch; at += kCacheLine) __builtin_prefetch(chunk + ahead + at);
        if (on_stored == nullptr) {
          kernels_.unpack(panels, chunk, tile.groups, unpacked);
          kernels_.on_unpacked[rows](tile, unpacked);
        } else if (!takes_two || i == 0) {
          on_stored(tile, {chunk, stride, ahead});
        }
      }
    }
    return {sums, kPanel, rows * kPanel};
  }

  /// A chunk is unpacked once, and every tile uses it while it is in L1.
  template <class BeforeTile>
  void add_products(const Band& band, int64_t panel, Interval chunks, NextWork next, float* sums,
                    const BeforeTile& before_tile) const {
    if (chunks.begin == 0) std::fill_n(sums, band.x.shape[0] * kPanel, 0.0F);
    const int64_t bytes_each = round_up(ceil_div(panels.chunk_bytes, band.tiles), kCacheLine);
    UnpackedChunk unpacked;
    for (int64_t index = chunks.begin; index < chunks.end; ++index) {
      const bool is_last = index + 1 == chunks.end;
      const std::byte* upcoming = is_last ? panels.chunk(next.panel, next.span) : panels.chunk(panel, index + 1);
      const int64_t groups = panels.groups_in(index);
      kernels_.unpack(panels, panels.chunk(panel, index), groups, unpacked);
      for (const Interval rows : std::span(band.rows).first(band.tiles)) {
        if (is_last) before_tile(rows);
        for (int64_t at = 0; at < bytes_each; at += kCacheLine) prefetch_line(upcoming + at);
        upcoming += bytes_each;
        kernels_.on_unpacked[rows.size()]({panels, inputs(band, index, rows), groups, sums + rows.begin * kPanel},
                                          unpacked);
      }
    }
  }

  IntegerPanels panels;

 private:
  int64_t group_bytes() const { return panels.group == 16 ? sizeof(InputGroup<16>) : sizeof(InputGroup<32>); }

  /// A band is laid out [chunk][tile][group][row].
  std::byte* inputs(const Band& band, int64_t chunk, Interval rows) const {
    return band.inputs + (chunk * band.x.shape[0] + rows.begin) * span_bytes();
  }

  const IntegerKernels& kernels_;
};

}  // namespace plait::cpu::PLAIT_ISA
