// Float weights are stored row by row, which suits both cuBLASLt and the streaming kernel.

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/matmul/embed.h"
#include "plait/backend/cuda/kernels/matmul/quantized_packing.h"

namespace plait::cuda {
namespace {

/// Rows start on cache lines, and so do the matrices that follow.
constexpr int64_t kRowMultiple = 32;

TensorView uploaded(const TensorView& tensor, ScratchArea area = ScratchArea::first) {
  if (tensor.device == Device::cuda) return tensor;
  const Interval bytes = footprint(tensor);
  auto* memory = scratch<std::byte>(area, bytes.size());
  queue_copy(memory, tensor.address() + bytes.begin, bytes.size());
  TensorView view = tensor;
  view.data = memory - bytes.begin;
  view.device = Device::cuda;
  return view;
}

void pack_floats(const TensorView& source, const TensorView& rows) {
  convert(uploaded(source), rows);
  fill(rows.slice(1, rows.width(), rows.strides[0] - rows.width()), 0);
}

struct FloatTable {
  static PLAIT_DEVICE int input_at(int place) { return place; }
  PLAIT_DEVICE float weight(int row, int place) const { return rows(row, place); }

  View rows;
};

}  // namespace

TensorView rows_of(const PackedMatrix& matrix) {
  if (!is_float(matrix.format)) fail_unsupported_format(matrix.format, Device::cuda);
  const int64_t rows = matrix.outputs * (matrix.gated ? 2 : 1);
  return TensorView::contiguous(matrix.data, reported_dtype(matrix.format),
                                {rows, round_up(matrix.inputs, kRowMultiple)}, Device::cuda)
      .slice(1, 0, matrix.inputs);
}

int64_t packed_bytes(const PackedMatrix& matrix) {
  if (!is_float(matrix.format)) return QuantizedLayout(matrix).bytes();
  const TensorView rows = rows_of(matrix);
  return rows.shape[0] * rows.strides[0] * bit_width(rows.dtype) / 8;
}

void pack(const PackArgs& args) {
  const PackedMatrix& matrix = args.matrix;
  const int64_t count = args.weights.shape[0];
  if (is_float(matrix.format)) {
    pack_floats(args.weights, rows_of(matrix).slice(0, args.first_output, count));
    if (matrix.gated) pack_floats(args.up, rows_of(matrix).slice(0, matrix.outputs + args.first_output, count));
  } else {
    quantize_and_pack({matrix, args.first_output, uploaded(args.weights),
                       matrix.gated ? uploaded(args.up, ScratchArea::second) : TensorView()});
  }
}

void widen(const TensorView& source, const TensorView& out) { convert(uploaded(source), out); }

void embed(const EmbedArgs& args) {
  is_float(args.table.format) ? embed_rows(args, FloatTable{rows_of(args.table)}) : embed_quantized(args);
}

}  // namespace plait::cuda
