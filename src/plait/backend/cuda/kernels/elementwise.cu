// Kernels that treat each element on its own.

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/vector_view.h"

namespace plait::cuda {

TensorView scratch_matrix(ScratchArea area, DType dtype, int64_t rows, int64_t width) {
  const int64_t stride = round_up(width, kVectorSize);
  void* memory = scratch_bytes(area, rows * stride * bit_width(dtype) / 8);
  return TensorView::contiguous(memory, dtype, {rows, stride}, Device::cuda).slice(1, 0, width);
}

void convert(const TensorView& x, const TensorView& out) {
  if (x.rank == 2 && x.strides[1] == 1 && out.strides[1] == 1) {
    const VectorView from(x);
    const VectorView to(out);
    return for_row_vectors(x.shape[0], x.width(),
                           [=] PLAIT_LAMBDA(int64_t row, int64_t i) { to.store(from.load(i, row), i, row); });
  }
  const FlatView from(x);
  const FlatView to(out);
  for_elements(x, [=] PLAIT_LAMBDA(int64_t row, int64_t i) { to(row, i).set(from(row, i)); });
}

void fill(const TensorView& out, float value) {
  const FlatView to(out);
  for_elements(out, [=] PLAIT_LAMBDA(int64_t row, int64_t i) { to(row, i).set(value); });
}

void clamp(const TensorView& x, float limit) {
  const FlatView rows(x);
  for_elements(x, [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    const float value = rows(row, i);
    rows(row, i).set(value > limit ? limit : value < -limit ? -limit : value);
  });
}

void softcap(const TensorView& x, float cap) {
  const FlatView rows(x);
  for_elements(x, [=] PLAIT_LAMBDA(int64_t row, int64_t i) { rows(row, i).set(cap * tanhf(rows(row, i) / cap)); });
}

void gate(const GateArgs& args) {
  const View x(args.x);
  const View gates(args.gate);
  const int64_t rows = args.gate.shape[0];
  const int64_t width = args.gate.width();
  const GateArgs::Function function = args.function;
  for_elements(args.x, [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    const float gate = gates(row % rows, i % width);
    const float sigmoid = 1 / (1 + expf(-gate));
    const float factor = function == GateArgs::Function::sigmoid ? sigmoid
                         : function == GateArgs::Function::silu  ? gate * sigmoid
                                                                 : gate;
    x(row, i).set(x(row, i) * factor);
  });
}

void gather(const GatherArgs& args) {
  const View x(args.x);
  const View out(args.out);
  const int32_t* rows = args.rows.data();
  for_elements(args.out, [=] PLAIT_LAMBDA(int64_t row, int64_t i) { out(row, i).set(x(rows[row], i)); });
}

}  // namespace plait::cuda
