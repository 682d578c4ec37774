// Matmul on operands as the caller holds them. Weights change from call to call, so a few blocks at a time are packed
// into the cache, just before the tiles that use them.

#include <vector>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/matmul/in_place_products.h"
#include "plait/backend/cpu/kernels/matmul/pack_strided.h"
#include "plait/backend/cpu/kernels/matmul/tile.h"
#include "plait/backend/cpu/simd/math.h"
#include "plait/core/buffer.h"
#include "plait/core/threads.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// Each band packs all the weights again. With this many rows in a band, packing takes a twentieth of the time.
constexpr int64_t kBandRows = 180;
/// Each task prepares its rows again, and keeps their sums in L2.
constexpr int64_t kTaskPanels = 16;
/// A single tile of rows is limited by memory, so its task should read whole rows of the weights.
constexpr int64_t kLoneTaskPanels = 128;
/// Packed blocks stay in L1 while a band's tiles visit them.
constexpr int64_t kPackedBytes = 32 * kKiB;
constexpr int64_t kPreparedBytes = 384 * kKiB;
/// Products of bytes reach 2¹⁴, so f32 sums this many blocks of them exactly.
constexpr int64_t kExactBlocks = 1024 / kBlock;

struct MatmulTask {
  const Product* product;
  Interval rows;
  Interval panels;
};

thread_local Buffer prepared_memory;
thread_local Buffer sums_memory;

int64_t panel_width(const Product& product) { return product.up.w.values ? kLanes : kPanel; }

/// An exact product multiplies the integer levels, and applies the scales at the end.
ops::Quantized factor(const Product& product, const ops::Quantized& operand) {
  return product.exact ? ops::Quantized(operand.values) : operand;
}

/// Turns the sums of one panel into outputs.
class Epilogue {
 public:
  Epilogue(const Product& product, int64_t panel) : product_(product), gated_(product.up.w.values) {
    for (int half = 0; half < 2; ++half) {
      const Projection& projection = gated_ && half == 1 ? product.up : product.linear;
      const int64_t output = outputs_[half] = panel * panel_width(product) + (gated_ ? 0 : half * kLanes);
      const StridedRow bias = row_of(projection.bias);
      if (bias.dtype == DType::int32) {
        integer_biases_[half] = as<Words>(StridedRow{bias.data, DType::f32, bias.stride, bias.size}.load(output));
      } else {
        biases_[half] = bias.load(output);
      }
      scales_[half] = product.exact && projection.w.scale ? row_of(projection.w.scale).load(output) : splat(1.0F);
    }
  }

  /// Uses `sums` as working memory.
  [[gnu::flatten]] void finish(float* sums, Interval rows) const {
    const auto update = [&](const auto& formula) {
      for (int64_t i = 0; i < rows.size(); ++i) {
        const auto [first, second] = formula(rows.begin + i, load(sums + i * kPanel), load(sums + i * kPanel + kLanes));
        store(sums + i * kPanel, first);
        store(sums + i * kPanel + kLanes, second);
      }
    };
    StridedRow out = row_of(product_.out, rows.begin);
    const bool raw = out.dtype == DType::int32;
    if (product_.exact) {
      update([&](int64_t row, Floats first, Floats second) {
        const float token_scale = product_.x.scale ? row_of(product_.x.scale, row)[0] : 1;
        const auto scaled = [&](Floats bits, int half) {
          const auto total = as<Ints>(as<Words>(bits) + integer_biases_[half]);
          return raw ? as<Floats>(total) : convert<Floats>(total) * scales_[half] * token_scale;
        };
        return std::pair(scaled(first, 0), scaled(second, 1));
      });
    }
    if (raw) {
      out.dtype = DType::f32;  // To store the bits as they are.
    } else if (product_.activation != Activation::none || gated_ || product_.linear.bias) {
      visit_activation(product_.activation, [&](auto activate) {
        update([&, bias = biases_, gated = gated_](int64_t, Floats first, Floats second) {
          const Floats y = activate(first + bias[0]);
          return gated ? std::pair(y * (second + bias[1]), second) : std::pair(y, activate(second + bias[1]));
        });
      });
    }
    if (const StridedRow scale = row_of(product_.quant.scale)) {
      const StridedRow offset = row_of(product_.quant.offset);
      update([&](int64_t, Floats first, Floats second) {
        return std::pair(requantize(first, scale, offset, outputs_[0]), requantize(second, scale, offset, outputs_[1]));
      });
    }
    const int64_t step = product_.out.strides[0] * bit_width(out.dtype) / 8;
    visit_row_type(out, [&, outputs = outputs_, gated = gated_]<class Typed>() {
      Typed row = out;
      for (int64_t i = 0; i < rows.size(); ++i, row.data += step) {
        row.store(outputs[0], load(sums + i * kPanel));
        if (!gated) row.store(outputs[1], load(sums + i * kPanel + kLanes));
      }
    });
  }

 private:
  const Product& product_;
  bool gated_;
  Pair<int64_t> outputs_{};
  Pair<Floats> biases_{};
  Pair<Words> integer_biases_{};
  Pair<Floats> scales_{};
};

template <class Format>
class StridedMatmul {
 public:
  explicit StridedMatmul(const MatmulTask& task)
      : product_(*task.product),
        rows_(task.rows),
        panels_(task.panels),
        x_(factor(product_, product_.x)),
        halves_{source_of(product_.linear), source_of(product_.up.w.values ? product_.up : product_.linear)},
        blocks_(ceil_div(product_.x.values.shape[1], kBlock)),
        tiles_(ceil_div(rows_.size(), Format::kMaxRows)),
        run_(blocks_in_run()),
        // A single tile multiplies after every block, so that prefetching never pauses.
        step_(tiles_ > 1 ? std::min(kPackedBlocks, ceil_div(run_, 2)) : 1) {}

  void run() {
    const int64_t sums_each = rows_.size() * kPanel;
    float* sums = ensure_capacity<float>(sums_memory, (panels_.size() + 1) * sums_each);
    float* run_sums = sums + panels_.size() * sums_each;
    if (product_.exact || blocks_ == 0) std::fill_n(sums, panels_.size() * sums_each, 0.0F);
    InputBlock* inputs = ensure_capacity<InputBlock>(prepared_memory, rows_.size() * run_);

    for (int64_t first = 0; first == 0 || first < blocks_; first += run_) {
      const Interval blocks{first, std::min(blocks_, first + run_)};
      prepare(inputs, blocks);
      for (int64_t panel = panels_.begin; panel < panels_.end; ++panel) {
        float* own = sums + (panel - panels_.begin) * sums_each;
        multiply_panel(inputs, panel, blocks, product_.exact ? run_sums : own, product_.exact ? first : 0);
        for (int64_t i = 0; product_.exact && !blocks.empty() && i < sums_each; i += kLanes) {
          store(own + i, load<Words>(own + i) + as<Words>(convert<Ints>(load(run_sums + i))));
        }
        if (blocks.end == blocks_) Epilogue(product_, panel).finish(own, rows_);
      }
    }
  }

 private:
  using Block = typename Format::Block;
  using InputBlock = typename Format::InputBlock;
  static constexpr int64_t kPackedBlocks = std::min<int64_t>(kPackedBytes / sizeof(Block), kExactBlocks / 2);

  MatrixSource source_of(const Projection& projection) const {
    return MatrixSource(factor(product_, projection.w), product_.exact ? 1 : projection.block);
  }

  /// Runs follow the weights' order in memory. If a row in memory holds one output's weights, a run is as long as
  /// possible; otherwise it is a few blocks.
  int64_t blocks_in_run() const {
    if (!halves_[0].is_transposed) return tiles_ > 1 ? 2 * kPackedBlocks : 1;
    const int64_t most = product_.exact ? kExactBlocks : kPreparedBytes / rows_.size() / int64_t{sizeof(InputBlock)};
    return blocks_ > 0 ? ceil_div(blocks_, ceil_div(blocks_, most)) : 1;
  }

  Interval tile_rows(int64_t tile) const { return share(rows_.size(), tiles_, tile); }

  PatchCorner corner(int64_t panel, int half, int64_t block) const {
    const int64_t output = product_.up.w.values ? panel * kLanes : panel * kPanel + half * kLanes;
    return halves_[half].is_transposed ? PatchCorner{output, block * kBlock} : PatchCorner{block * kBlock, output};
  }

  void prepare(InputBlock* inputs, Interval blocks) const {
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const Interval rows = tile_rows(tile);
      prepare_inputs<Format>(inputs + rows.begin * blocks.size(), x_, /*transposed=*/false, rows + rows_.begin, blocks);
    }
  }

  /// `sums` already holds the sums of the blocks from `first_summed` up to the start of `blocks`.
  void multiply_panel(const InputBlock* inputs, int64_t panel, Interval blocks, float* sums, int64_t first_summed) {
    std::array<Block, kPackedBlocks> packed;
    const int64_t widening = std::max<int64_t>(8 * sizeof(Block) / (kBlock * kPanel) / bit_width(halves_[0].dtype), 1);
    for (int64_t first = blocks.begin; first < blocks.end; first += step_) {
      const int64_t count = std::min(step_, blocks.end - first);
      // Packs along rows first, since the cache lines of one column may all map to the same few sets in L1.
      for (int half = 0; half < 2; ++half) {
        for (int64_t i = 0; i < count; ++i) {
          const auto pack =
              halves_[half].is_transposed ? pack_across<Format, MatrixSource> : pack_along<Format, MatrixSource>;
          pack(packed[i], half, halves_[half], corner(panel, half, first + i));
        }
      }
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        const Interval rows = tile_rows(tile);
        const int64_t steps = ceil_div(blocks.size(), step_);
        const void* upcoming =
            prefetch_after(panel, blocks, (first - blocks.begin) / step_ * tiles_ + tile, steps * tiles_);
        multiply<Format>({.x = inputs + rows.begin * blocks.size() + (first - blocks.begin) * rows.size(),
                          .rows = rows.size(),
                          .weights = packed.data(),
                          .blocks = count,
                          .sums = sums + rows.begin * kPanel,
                          .sums_stride = kPanel,
                          .resume = first > first_summed,
                          .upcoming = upcoming != nullptr ? upcoming : packed.data(),
                          .prefetch_divisor = tiles_ * widening});
      }
    }
  }

  /// Prefetches a share of the weights that follow those of `panel` and `blocks`: the next panel's, or the next run's.
  /// If the share is contiguous, returns its start instead, since the microkernel spreads its prefetches more evenly.
  const void* prefetch_after(int64_t panel, Interval blocks, int64_t part, int64_t parts) const {
    Interval panels{panel + 1, panel + 2};
    const bool by_block = run_ == 1 && !halves_[0].is_transposed && tiles_ == 1;
    if (by_block) {
      part = panel - panels_.begin;
      parts = panels_.size();
      panels = panels_;
    }
    if (by_block || panel + 1 == panels_.end) {
      blocks = blocks + run_;
      panels = panels + (panels_.begin - panels.begin);
    }
    const Interval outputs{panels.begin * panel_width(product_), panels.end * panel_width(product_)};
    const Interval inputs{blocks.begin * kBlock, (blocks.begin + run_) * kBlock};
    const auto prefetch = [&](const MatrixSource& source, int64_t own, int64_t all) {
      return source.is_transposed ? source.prefetch(outputs, inputs, own, all)
                                  : source.prefetch(inputs, outputs, own, all);
    };
    if (!product_.up.w.values) return prefetch(halves_[0], part, parts);
    const int64_t for_gate = ceil_div(parts, 2);
    return part < for_gate ? prefetch(halves_[0], part, for_gate)
                           : prefetch(halves_[1], part - for_gate, parts - for_gate);
  }

  const Product& product_;
  Interval rows_;
  Interval panels_;
  MatrixSource x_;
  Pair<MatrixSource> halves_;
  int64_t blocks_;
  int64_t tiles_;
  int64_t run_;   // Blocks whose inputs are prepared together.
  int64_t step_;  // Blocks that are packed together.
};

/// Whether a product has so few rows, and weights so plainly stored, that they are best multiplied where they are.
bool suits_in_place(const Product& product) {
  constexpr int64_t kMostRows = 3 * int64_t{kInPlaceRows};
  const auto is_plain = [&](const ops::Quantized& w) {
    return is_dense({w.values.transposed(), w.scale, w.offset}) && w.values.dtype == product.linear.w.values.dtype;
  };
  return product.out.shape[0] <= kMostRows && !product.exact && !product.x.scale && !product.x.offset &&
         product.x.values.width() % kPanel == 0 && is_plain(product.linear.w) &&
         (!product.up.w.values || is_plain(product.up.w));
}

void multiply_in_place(const MatmulTask& task) {
  const Product& product = *task.product;
  const int64_t rows = task.rows.size();
  const int64_t width = product.x.values.width();
  const DType dtype = product.linear.w.values.dtype;
  const bool gated = static_cast<bool>(product.up.w.values);
  float* x = ensure_capacity<float>(prepared_memory, rows * width);
  float* sums = ensure_capacity<float>(sums_memory, rows * kPanel);
  for (int64_t row = 0; row < rows; ++row) arrange_row(row_of(product.x.values, row), dtype, x + row * width);

  const auto list_outputs = [&](int64_t half_panel, std::array<const std::byte*, kLanes>& addresses) {
    const TensorView& w = (gated && half_panel % 2 == 1 ? product.up : product.linear).w.values;
    const int64_t first = (gated ? half_panel / 2 : half_panel) * kLanes;
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = w.address(0, std::min(first + lane, w.shape[1] - 1));
  };
  RowBundle bundle;
  list_outputs(2 * task.panels.begin, bundle.upcoming);
  for (int64_t half_panel = 2 * task.panels.begin; half_panel < 2 * task.panels.end; ++half_panel) {
    bundle.rows = bundle.upcoming;
    list_outputs(half_panel + 1, bundle.upcoming);
    for (int64_t row = 0; row < rows; row += kInPlaceRows) {
      visit_in_place_tile(dtype, rows - row, [&]<DType kDtype, int kRows>() {
        dot_with_bundle<kDtype, kRows>(x + row * width, width, bundle, sums + row * kPanel + half_panel % 2 * kLanes,
                                       kPanel);
      });
    }
    if (half_panel % 2 == 1) Epilogue(product, half_panel / 2).finish(sums, task.rows);
  }
}

}  // namespace

void products(std::span<const Product> all) {
  constexpr int64_t kTasksPerThread = 4;
  const int64_t threads = thread_count();
  int64_t bands_in_all = 0;
  for (const Product& product : all) bands_in_all += ceil_div(product.out.shape[0], kBandRows);

  std::vector<MatmulTask> tasks;
  for (const Product& product : all) {
    if (product.out.size() == 0) continue;
    const int64_t rows = product.out.shape[0];
    const int64_t bands = ceil_div(rows, kBandRows);
    const int64_t panels = ceil_div(product.out.shape[1], panel_width(product));
    const int64_t for_threads = threads > 1 ? std::min(panels, ceil_div(kTasksPerThread * threads, bands_in_all)) : 1;
    const int64_t parts = std::max(
        for_threads, ceil_div(panels, rows > F32Format::kMaxRows ? kTaskPanels * 16 / kLanes : kLoneTaskPanels));
    for (int64_t i = 0; i < bands * parts; ++i) {
      tasks.push_back({&product, share(rows, bands, i % bands), share(panels, parts, i / bands)});
    }
  }
  parallel_for(std::ssize(tasks), [&](int64_t index) {
    const Product& product = *tasks[index].product;
    if (suits_in_place(product)) return multiply_in_place(tasks[index]);
    // bf16 holds every byte exactly.
    visit_working_format(product.exact ? DType::bf16 : product.x.values.dtype,
                         [&]<class Format>(Format) { StridedMatmul<Format>(tasks[index]).run(); });
  });
}

}  // namespace plait::cpu::PLAIT_ISA
