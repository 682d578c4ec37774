// Products with quantised weights: streamed for few rows, and for many, widened for cuBLASLt.

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/matmul/quantized_packing.h"
#include "plait/backend/cuda/kernels/matmul/quantized_weights.h"
#include "plait/backend/cuda/kernels/matmul/streaming_kernel.h"

namespace plait::cuda {
namespace {

/// A block has one tile, and its warps take the chunks in turns. Rows of `out` have room for whole chunks.
template <class Weights>
struct WidenWeightsKernel {
  static constexpr int kThreads = 256;
  using SharedMemory = typename Weights::Table;

  PLAIT_DEVICE void operator()(SharedMemory& table) const {
    weights.template fill<kThreads>(table);
    sync_block();
    const int t = thread_index() % 4;
    PLAIT_NO_UNROLL
    for (int chunk = thread_index() / kWarp; chunk < weights.chunks; chunk += kThreads / kWarp) {
      const auto step = weights.load(weights.tile(matrix, block_index()), chunk);
      const auto scales = weights.scales(step);
      const auto offsets = weights.shift != Shift::none ? weights.offsets(step, scales) : decltype(scales){};
      PLAIT_UNROLL
      for (int index = 0; index < kChunkInputs / 16; ++index) {
        const Quad levels = Weights::levels(step, table, index);
        const std::array<float, 2> scale = scales.of(index * Weights::kBlocks / 16);
        const std::array<float, 2> offset = offsets.of(index * Weights::kBlocks / 16);
        PLAIT_UNROLL
        for (int half = 0; half < 2; ++half) {
          const auto scaled = [&](uint32_t pair) {
            return narrow_pair<Bf16>(scale[half] * float_of(pair << 16) + offset[half],
                                     scale[half] * float_of(pair & 0xFFFF0000) + offset[half]);
          };
          const int row = thread_index() % kWarp / 4 + 8 * half;
          if (weights.shape.output_of(block_index(), row) >= weights.shape.outputs) continue;
          const int64_t first = int64_t{weights.shape.plain_row(block_index(), row)} * weights.chunks + chunk;
          store_words(out + first * kChunkInputs + 16 * index + 4 * t,
                      {scaled(levels[half]), scaled(levels[half + 2])});
        }
      }
    }
  }

  Weights weights;
  const std::byte* matrix;
  Bf16* out;
};

}  // namespace

TensorView stream_quantized_weights(const MatmulArgs& args) {
  const QuantizedLayout layout(args.weights);
  TensorView sums;
  layout.visit_storage(
      [&]<ElementStorage kStorage> { sums = stream_weights(args, QuantizedWeights<kStorage>{layout}); });
  return sums;
}

TensorView widened_rows(const PackedMatrix& matrix) {
  const QuantizedLayout layout(matrix);
  const TensorView rows = scratch_matrix(ScratchArea::second, DType::bf16, matrix.outputs * (matrix.gated ? 2 : 1),
                                         int64_t{layout.chunks} * kChunkInputs);
  layout.visit_storage([&]<ElementStorage kStorage> {
    launch(layout.shape.tiles(),
           WidenWeightsKernel<QuantizedWeights<kStorage>>{{layout}, matrix.data, static_cast<Bf16*>(rows.data)});
  });
  return rows.slice(1, 0, matrix.inputs);
}

TensorView inputs_for(const PackedMatrix& matrix, const TensorView& x) {
  const QuantizedLayout layout(matrix);
  if (!layout.has_gains && !layout.has_order) return x;
  const TensorView rounded = scratch_matrix(ScratchArea::first, DType::bf16, x.shape[0], x.width());
  const std::byte* data = matrix.data;
  const View from(x);
  const View to(rounded);
  for_elements(x, [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    to(row, i).set(layout.has_order ? from(row, layout.order(data)[i]).as<float>()
                                    : from(row, i).as<float>() * layout.gains(data)[i]);
  });
  return rounded;
}

}  // namespace plait::cuda
