#include "plait/backend/cpu/kernels/matmul/tile.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

template <class Format, int kRows, int kPanels>
class Microkernel {
 public:
  [[gnu::flatten]] static void run(const Tile<Format>& tile) { Microkernel(tile).multiply(tile); }

 private:
  using Block = typename Format::Block;
  using InputBlock = typename Format::InputBlock;
  using Accumulators = std::array<std::array<Floats, 2 * kPanels>, kRows>;

  /// The steps that share a prefetch, and the bytes of weights that they read.
  static constexpr int kStepsPerLine = std::max<int>(kCacheLine * Format::kSteps / sizeof(Block), 1);
  static constexpr int kStepBytes = kStepsPerLine * sizeof(Block) / Format::kSteps;

  explicit Microkernel(const Tile<Format>& tile)
      : panel_stride_(tile.panel_stride),
        upcoming_(static_cast<const char*>(tile.upcoming)),
        share_(256U / static_cast<uint32_t>(tile.prefetch_divisor)) {}

  template <class Body>
  static void for_each_sum(const Body& body) {
    unrolled<kRows>([&](int row) { unrolled<2 * kPanels>([&](int vector) { body(row, vector); }); });
  }

  void multiply(const Tile<Format>& tile) {
    float* const stored = tile.sums;
    const int64_t stride = tile.sums_stride;
    Accumulators sums;
    if (tile.resume) {
      for_each_sum([&](int row, int vector) { sums[row][vector] = load(stored + row * stride + vector * kLanes); });
    } else {
      for_each_sum([&](int row, int vector) { sums[row][vector] = Floats{}; });
    }
    const InputBlock* x = tile.x;
    const Block* const end = tile.weights + tile.blocks;
    const auto last_steps = static_cast<int>(Format::kSteps - tile.padding * Format::kSteps / kBlock);
    for (const Block* block = tile.weights; block != end; ++block, x += kRows) {
      add_block(sums, x, block, block + 1 == end ? last_steps : Format::kSteps);
    }
    for_each_sum([&](int row, int vector) { store(stored + row * stride + vector * kLanes, sums[row][vector]); });
  }

  void add_block(Accumulators& sums, const InputBlock* x, const Block* block, int steps) {
    const char* next_inputs = reinterpret_cast<const char*>(x + 2 * kRows);
    for (int first = 0; first < steps; first += kStepsPerLine) {
      prefetch_ahead();
      if (kRows > 6) __builtin_prefetch(next_inputs + first * (kRows * sizeof(InputBlock) / Format::kSteps));
      unrolled<kStepsPerLine * kPanels>([&](int i) {
        const int step = first + i / kPanels;
        const int panel = i % kPanels;
        const auto weights = Format::weights(block[panel * panel_stride_], step);
        unrolled<kRows>([&](int row) {
          const auto input = Format::input(x[row], step);
          sums[row][2 * panel] = Format::dot(sums[row][2 * panel], weights[0], input);
          sums[row][2 * panel + 1] = Format::dot(sums[row][2 * panel + 1], weights[1], input);
        });
      });
    }
  }

  /// Prefetches this tile's share of the upcoming weights, for those steps.
  void prefetch_ahead() {
    constexpr int kLocality = kPanels > 1 ? 3 : 2;  // Streams go to L1. A whole panel would not fit, and goes to L2.
    unrolled<kPanels>([&](int panel) {
      const char* line = upcoming_ + panel * panel_stride_ * sizeof(Block);
      unrolled<ceil_div(kStepBytes, kCacheLine)>(
          [&](int i) { __builtin_prefetch(line + i * kCacheLine, 0, kLocality); });
    });
    upcoming_ += (kStepBytes * share_ + 255) >> 8;
  }

  int64_t panel_stride_;
  const char* upcoming_;
  int64_t share_;  // This tile's share of the upcoming weights, in 256ths.
};

template <class Format, int kRows, int kPanels>
constexpr auto microkernel() -> void (*)(const Tile<Format>&) {
  if constexpr (kPanels <= max_panels<Format>(kRows)) return Microkernel<Format, kRows, kPanels>::run;
  return nullptr;
}

}  // namespace

template <class Format>
void multiply(const Tile<Format>& tile) {
  static constexpr auto kByShape = []<int... kShape>(std::integer_sequence<int, kShape...>) {
    return std::array{microkernel<Format, kShape / kMaxPanels + 1, kShape % kMaxPanels + 1>()...};
  }(std::make_integer_sequence<int, Format::kMaxRows * kMaxPanels>{});
  kByShape[(tile.rows - 1) * kMaxPanels + tile.panels - 1](tile);
}

template void multiply(const Tile<F32Format>&);
template void multiply(const Tile<Bf16Format>&);
template void multiply(const Tile<F16Format>&);
template void multiply(const Tile<Int8KvFormat>&);

}  // namespace plait::cpu::PLAIT_ISA
