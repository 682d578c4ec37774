// Quantises floats to int8, int4 or one of `evenly_spaced_weights`, all of which have blocks of 32.

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/matmul/quantized_packing.h"
#include "plait/backend/quantizing_rules.h"

namespace plait::cuda {
namespace {

constexpr int kQuantizedBlock = 32;
constexpr int kBlocksInChunk = kChunkInputs / kQuantizedBlock;
using WeightBlock = std::array<float, kQuantizedBlock>;

/// The rows of the gate, and then any of `up`.
struct FloatRows {
  PLAIT_DEVICE float operator()(int64_t row, int64_t input) const {
    return row < outputs ? weights(row, input) : up(row - outputs, input);
  }

  PLAIT_DEVICE WeightBlock block(int64_t row, int64_t index, const float* gains) const {
    WeightBlock values{};
    PLAIT_NO_UNROLL
    for (int64_t k = 0, input = index * kQuantizedBlock; k < kQuantizedBlock && input < inputs; ++k, ++input)
      values[k] = (*this)(row, input) / (gains != nullptr ? gains[input] : 1);
    return values;
  }

  View weights;
  View up;
  int64_t outputs;
  int64_t count;
  int64_t inputs;
};

/// One block of threads has all the inputs.
struct GainsKernel {
  static constexpr int kThreads = 512;

  PLAIT_DEVICE void operator()() const {
    double own = 0;
    for (int64_t input = thread_index(); input < rows.inputs; input += kThreads) {
      float squares = 0;
      for (int64_t row = 0; row < rows.count; ++row) squares += rows(row, input) * rows(row, input);
      own += gains[input] = squares < kInfinity ? squares : 0;
    }
    const double mean = block_reduce<kThreads>(own, Plus()) / static_cast<double>(rows.inputs);
    for (int64_t input = thread_index(); input < rows.inputs; input += kThreads)
      gains[input] = gain_for(gains[input], mean);
  }

  FloatRows rows;
  float* gains;
};

struct LevelGrid {
  /// The element nearest to a weight that has been divided by its scale.
  PLAIT_DEVICE int element(float x) const {
    const auto half = static_cast<float>(middle);
    if (middle > 0) return static_cast<int>(fminf(fmaxf(rintf(x), -half), half - 1)) + middle;
    int code = 0;
    for (int step = 8; step > 0; step /= 2) {
      if (2 * x > static_cast<float>(code_book[code + step - 1] + code_book[code + step])) code += step;
    }
    return code;
  }

  PLAIT_DEVICE float level(float x) const {
    return static_cast<float>(middle > 0 ? element(x) - middle : code_book[element(x)]);
  }

  /// Tries several ways to spread the weights over the levels, fits a scale to each, and keeps the closest fit. NaN if
  /// a weight is not finite.
  PLAIT_DEVICE float best_scale(const WeightBlock& weights) const {
    float extreme = kSmallestScale;
    float squares = 0;
    for (const float weight : weights) {
      if (fabsf(weight) > fabsf(extreme)) extreme = weight;
      squares += weight * weight;
    }
    float best = fabsf(extreme) / 127;  // With 8 bits, a search gains nothing.
    float best_fit = 0;
    PLAIT_NO_UNROLL
    for (size_t trial = 0; middle < 128 && trial < extreme_levels.size(); ++trial) {
      float level_by_weight = 0;
      float level_by_level = 0;
      PLAIT_NO_UNROLL
      for (const float weight : weights) {
        const float nearest = level(weight * (extreme_levels[trial] / extreme));
        level_by_weight += nearest * weight;
        level_by_level += nearest * nearest;
      }
      const float scale = level_by_weight / level_by_level;
      if (!(scale * level_by_weight > best_fit)) continue;  // The squared error is `squares` less this.
      best = scale;
      best_fit = scale * level_by_weight;
    }
    return best + 0 * squares;
  }

  int middle;  // 0 with a code book, which must ascend.
  CodeBook code_book;
  ExtremeLevels extreme_levels;
};

/// Rounding to bf16 takes off at most one part in 256.
PLAIT_DEVICE float bf16_at_least(float x) { return float_of(narrow_pair<Bf16>(0, x * (1 + 0x1p-8F))); }

}  // namespace

void quantize_and_pack(const PackArgs& args) {
  const QuantizedLayout layout(args.matrix);
  const int64_t outputs = args.weights.shape[0];
  const FloatRows rows{args.weights, args.up, outputs, outputs * (args.matrix.gated ? 2 : 1), args.matrix.inputs};
  float* gains = layout.has_gains ? reinterpret_cast<float*>(args.matrix.data) : nullptr;
  if (gains != nullptr && args.first_output == 0) launch(1, GainsKernel{rows, gains});

  const LevelGrid grid{
      layout.middle, layout.code_book,
      layout.storage.is_code ? kExtremeCodeLevels : extreme_even_levels(static_cast<float>(-layout.middle))};
  const int64_t blocks = int64_t{layout.chunks} * kBlocksInChunk;
  auto* chunks = reinterpret_cast<UnpackedChunk*>(
      scratch_bytes(ScratchArea::third,
                    rows.count * layout.chunks * int64_t{sizeof(UnpackedChunk) + kBlocksInChunk * sizeof(float)}));
  auto* fitted = reinterpret_cast<float*>(chunks + rows.count * layout.chunks);
  for_elements(rows.count, blocks, [=] PLAIT_LAMBDA(int64_t row, int64_t block) {
    fitted[row * blocks + block] = grid.best_scale(rows.block(row, block, gains));
  });

  const bool has_supers = layout.has_supers;
  for_elements(rows.count, blocks, [=] PLAIT_LAMBDA(int64_t row, int64_t block) {
    const int64_t chunk = (row * blocks + block) / kBlocksInChunk;
    const int64_t within = block % kBlocksInChunk;
    const float* scales = fitted + chunk * kBlocksInChunk;
    float largest = kSmallestScale;
    for (int i = 0; i < kBlocksInChunk; ++i)
      largest = fmaxf(largest, fabsf(scales[i])) + 0 * (largest + scales[i]);  // A NaN stays.
    const float super_scale = has_supers ? bf16_at_least(largest / 127) : 1;
    const float scale = has_supers ? fmaxf(rintf(scales[within] / super_scale), -127) : bf16_at_least(scales[within]);

    UnpackedChunk& out = chunks[chunk];
    out.scales[within] = scale;
    if (within == 0) out.super_scale = super_scale;
    const WeightBlock weights = rows.block(row, block, gains);
    PLAIT_NO_UNROLL
    for (int k = 0; k < kQuantizedBlock; ++k) {
      out.elements[within * kQuantizedBlock + k] =
          static_cast<uint8_t>(grid.element(scale != 0 ? weights[k] / (super_scale * scale) : 0));
    }
  });
  write_records(args.matrix, Interval{0, outputs} + args.first_output, chunks);
}

}  // namespace plait::cuda
