// Matmul prepares its rows for the dot instruction, multiplies them by panels a tile at a time, and finishes each
// tile's sums with bias, activation, gate and residual while they are still in the cache.

#include "plait/backend/cpu/kernels/for_rows.h"
#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/packing.h"
#include "plait/backend/cpu/kernels/tile.h"
#include "plait/backend/cpu/simd/math.h"
#include "plait/core/buffer.h"

#include <cstdlib>
inline int64_t knob(const char* n, int64_t d) { const char* v = std::getenv(n); return v ? std::atoll(v) : d; }

namespace plait::cpu::PLAIT_ISA {
namespace {

// Blocking changes speed alone, never a result.

/// A band of rows reuses each panel from the cache. This many make fetching the panel a small part of the work.
constexpr int64_t kMaxBandRows = 264;
#define kBandRows ([]{static const int64_t v = knob("K_BAND", 132); return v;}())
/// The share of a core's L2 cache for a band's activations. Longer rows are summed in several runs.
#define kBandBytes ([]{static const int64_t v = knob("K_BYTES", 384) * kKiB; return v;}())
/// Panels whose unfinished sums wait between such runs.
constexpr int64_t kPanelsPerRun = 8;
/// How far ahead a lone tile fetches its own panels.
#define kStreamAhead ([]{static const int64_t v = knob("K_AHEAD", 2048); return v;}())
/// Streams start cold, so a task should be long; yet a slow thread's tasks should be there for others to take.
#define kStreamTaskBytes ([]{static const int64_t v = knob("K_TASK", 512) * kKiB; return v;}())
/// Bounds the memory of prepared rows.
constexpr int64_t kPreparedBytes = 8 * kMiB;

thread_local Buffer prepared_rows;

/// Turns the sums of `rows` into outputs [first_output, first_output + a panel's width).
void finish(const MatmulArgs& args, const float* sums, int64_t sums_stride, Interval rows, int64_t first_output) {
  const bool gated = args.weights.gated;
  const Activation activation = args.activation;
  const int64_t end_output = std::min(args.weights.outputs, first_output + (gated ? kLanes : kPanel));
  for (int64_t output = first_output; output < end_output; output += kLanes, sums += kLanes) {
    const int64_t count = end_output - output;
    const Floats bias = args.bias ? load_some(args.bias.floats(0, output), count) : Floats{};
    const Floats up_bias = args.bias && gated ? load_some(args.bias.floats(1, output), count) : Floats{};
    const float* residual = args.residual ? args.residual.floats(rows.begin, output) : nullptr;
    float* out = args.out.floats(rows.begin, output);
    for (int64_t row = 0; row < rows.size(); ++row) {
      Floats y = activate(activation, load(sums + row * sums_stride) + bias);
      if (gated) y *= load(sums + row * sums_stride + kLanes) + up_bias;
      if (residual != nullptr) y += load_some(residual + row * args.residual.strides[0], count);
      store_some(out + row * args.out.strides[0], count, y);
    }
  }
}

template <class Format>
class Matmul {
 public:
  using Input = typename Format::Input;
  using Block = typename Format::Block;

  Matmul(const MatmulArgs& args, Interval rows)
      : args_(args),
        panels_(args.weights),
        rows_(rows),
        tiles_(ceil_div(rows.size(), Format::kMaxRows)),
        prepared_(ensure_capacity<Input>(prepared_rows, rows.size() * panels_.blocks)) {}

  void run() const {
    for_rows(tiles_, Format::kMaxRows * args_.weights.inputs, [&](int64_t tile) { prepare(tile_rows(tile)); });
    if (tiles_ == 1) {
      const int64_t threads = thread_count();
      const int64_t bytes = panels_.count * panels_.blocks * int64_t{sizeof(Block)};
      const int64_t tasks = std::min(panels_.count, threads * ceil_div(bytes, threads * kStreamTaskBytes));
      parallel_for(tasks, [&](int64_t task) { stream(share(panels_.count, tasks, task)); });
    } else {
      const int64_t bands = ceil_div(tiles_, kBandRows / Format::kMaxRows);
      const int64_t band_bytes = ceil_div(rows_.size(), bands) * panels_.blocks * int64_t{sizeof(Input)};
      const int64_t runs = std::min(panels_.blocks, ceil_div(band_bytes, kBandBytes));
      const int64_t groups = runs == 1 ? panels_.count : ceil_div(panels_.count, kPanelsPerRun);
      parallel_for(bands * groups, [&](int64_t task) {
        multiply_band(share(tiles_, bands, task / groups), share(panels_.count, groups, task % groups), runs);
      });
    }
  }

 private:
  Interval tile_rows(int64_t tile) const {
    const Interval rows = share(rows_.size(), tiles_, tile);
    return {rows_.begin + rows.begin, rows_.begin + rows.end};
  }

  /// A tile's inputs, laid out [block][row].
  Input* inputs(Interval rows) const { return prepared_ + (rows.begin - rows_.begin) * panels_.blocks; }

  void prepare(Interval rows) const {
    for (int64_t i = 0; i < rows.size(); ++i) {
      prepare_row<Format>(inputs(rows) + i, rows.size(), args_.x.floats(rows.begin + i), args_.weights.inputs);
    }
  }

  /// One tile's worth of rows: the time goes into reading weights, so read them as a few long streams.
  void stream(Interval panels) const {
    const int64_t length = ceil_div(panels.size(), max_panels<Format>(rows_.size()));
    constexpr int64_t kStride = int64_t{kMaxPanels} * kPanel;
    alignas(kCacheLine) std::array<float, Format::kMaxRows * kStride> sums;
    for (int64_t first = panels.begin; first < panels.begin + length; ++first) {
      const int64_t streams = ceil_div(panels.end - first, length);
      multiply<Format>({.x = prepared_,
                        .rows = rows_.size(),
                        .weights = panels_[first],
                        .blocks = panels_.blocks,
                        .panels = streams,
                        .panel_stride = length * panels_.blocks,
                        .sums = sums.data(),
                        .sums_stride = kStride,
                        .upcoming = reinterpret_cast<const char*>(panels_[first]) + kStreamAhead});
      for (int64_t i = 0; i < streams; ++i) {
        finish(args_, &sums[i * kPanel], kStride, rows_, (first + i * length) * panels_.width);
      }
    }
  }

  /// Many rows: the time goes into arithmetic, so every tile of the band visits a panel while it is in the cache.
  void multiply_band(Interval tiles, Interval panels, int64_t runs) const {
    alignas(kCacheLine) std::array<float, kPanelsPerRun * kMaxBandRows * kPanel> waiting;
    for (int64_t run = 0; run < runs; ++run) {
      const Interval blocks = share(panels_.blocks, runs, run);
      const bool last_run = run + 1 == runs;
      float* sums = waiting.data();
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const Block* next = panel + 1 < panels.end ? panels_[panel + 1] + blocks.begin
                            : last_run             ? panels_[panel + 1]
                                                   : panels_[panels.begin] + blocks.end;
        const int64_t bytes_each = blocks.size() * int64_t{sizeof(Block)} / tiles.size();
        for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
          const Interval rows = tile_rows(tile);
          multiply<Format>({.x = inputs(rows) + blocks.begin * rows.size(),
                            .rows = rows.size(),
                            .weights = panels_[panel] + blocks.begin,
                            .blocks = blocks.size(),
                            .sums = sums,
                            .sums_stride = kPanel,
                            .resume = run > 0,
                            .upcoming = reinterpret_cast<const char*>(next) + (tile - tiles.begin) * bytes_each,
                            .sharers = tiles.size()});
          if (last_run) finish(args_, sums, kPanel, rows, panel * panels_.width);
          if (runs > 1) sums += rows.size() * kPanel;
        }
      }
    }
  }

  const MatmulArgs& args_;
  Panels<Format> panels_;
  Interval rows_;
  int64_t tiles_;
  Input* prepared_;
};

}  // namespace

void matmul(const MatmulArgs& args) {
  visit_format(args.weights.dtype, [&]<class Format>(Format) {
    const int64_t rows = args.x.shape[0];
    const int64_t row_bytes = Panels<Format>(args.weights).blocks * int64_t{sizeof(typename Format::Input)};
    const int64_t passes = std::min(rows, ceil_div(rows * row_bytes, kPreparedBytes));
    for (int64_t pass = 0; pass < passes; ++pass) Matmul<Format>(args, share(rows, passes, pass)).run();
  });
}

}  // namespace plait::cpu::PLAIT_ISA
