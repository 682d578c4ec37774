#include "plait/backend/cuda/blas.h"
#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/matmul/streaming_kernel.h"

namespace plait::cuda {
namespace {

/// A smaller matrix is read in less time than one more kernel takes.
constexpr int64_t kLeastBytesToDivide = 4 * kMiB;

}  // namespace

StreamingProblem::StreamingProblem(const MatmulArgs& args, int band_rows, int step_inputs)
    : x(args.x.floats()),
      x_stride(args.x.strides[0]),
      x_has_vectors(has_aligned_rows(args.x) && args.x.width() % kVectorSize == 0),
      rows(static_cast<int>(args.x.shape[0])),
      matrices(args.weights.data),
      matrix_bytes(round_up(packed_bytes(args.weights), kCacheLine)),
      shape(args.weights),
      groups(GroupList::of_counts(args.groups, rows)),
      epilogue(Epilogue::of(args)),
      bands(static_cast<int>(std::min<int64_t>(rows, ceil_div(rows, band_rows) + groups.count))) {
  const int64_t steps = std::max<int64_t>(ceil_div(shape.inputs, step_inputs), 1);
  // Nearly two for each multiprocessor: 256 tiles are a common number, and an H100 has 132.
  const int64_t enough_blocks = current_gpu().multiprocessors * 19 / 10;
  const auto blocks_with = [&](int log2) { return bands * ceil_div(shape.tiles(), kStreamingWarps >> log2); };
  // Each block reads its band's rows, which should not come to more than its weights.
  const bool is_large = matrix_bytes >= kLeastBytesToDivide;
  const int64_t band_bytes = std::min(rows, band_rows) * int64_t{shape.inputs} * int64_t{sizeof(float)};
  const int64_t least_tiles = is_large && groups.count == 0 ? band_bytes * shape.tiles() / matrix_bytes : 1;
  while (blocks_with(turns_log2) < enough_blocks && 1 << turns_log2 < steps &&
         kStreamingWarps >> (turns_log2 + 1) >= std::max<int64_t>(least_tiles, 1))
    ++turns_log2;
  tile_runs = static_cast<int>(ceil_div(shape.tiles(), kStreamingWarps >> turns_log2));

  const int64_t wanted_parts = least_tiles > 1 ? ceil_div(enough_blocks, std::max<int64_t>(blocks(), 1)) : 1;
  part_steps = static_cast<int>(round_up(ceil_div(steps, wanted_parts), 1 << turns_log2));
  parts = static_cast<int>(ceil_div(steps, part_steps));
  if (parts == 1) return;
  const int64_t width = int64_t{shape.outputs} * (shape.gated ? 2 : 1);
  part_sums = TensorView::contiguous(scratch<float>(ScratchArea::third, parts * width * rows), DType::f32,
                                     {parts, rows, width}, Device::cuda);
}

TensorView part_sums_of(const StreamingProblem& problem) {
  if (problem.parts == 1) return {};
  return TensorView::contiguous(problem.part_sums.data, DType::f32,
                                {problem.parts, problem.rows, problem.part_sums.strides[1]}, Device::cuda);
}

TensorView streaming_matmul(const MatmulArgs& args) {
  if (!is_float(args.weights.format)) return stream_quantized_weights(args);
  const TensorView rows = rows_of(args.weights);
  TensorView sums;
  visit_float_type(rows.dtype, [&]<class T>(T) {
    sums = stream_weights(args, FloatWeights<T>{TileShape(args.weights), rows.strides[0]});
  });
  return sums;
}

}  // namespace plait::cuda
