#include "plait/backend/cuda/kernels/moe/grouped_matmul.h"

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/moe/row_pieces.h"
#include "plait/backend/cuda/kernels/moe/tiled_product.h"

namespace plait::cuda {
namespace {

/// Rounds x, and pads its rows with zeros to those of `out`.
template <class Piece>
void round_expert_inputs(const TensorView& x, const TensorView& out) {
  const View from(x);
  const View to(out);
  const int64_t width = x.width();
  for_pieces<Piece>(out.shape[0], out.width(), [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    Piece::store(to(row, i), i < width ? Piece::load(from(row, i)) : typename Piece::Floats{});
  });
}

}  // namespace

void grouped_matmul(const MatmulArgs& args) {
  const int64_t rows = args.x.shape[0];
  const int64_t outputs = args.weights.outputs;
  const bool gated = args.weights.gated;
  const TensorView first = rows_of(args.weights);
  const TensorView x = scratch_matrix(ScratchArea::first, first.dtype, rows, round_up(first.width(), kVectorSize));
  visit_row_piece({args.x}, [&]<class Piece>(Piece) { round_expert_inputs<Piece>(args.x, x); });

  TensorView w = first.slice(1, 0, x.width()).transposed().with_axis(0, std::ssize(args.groups));
  w.strides[0] = first.shape[0] * first.strides[0];
  const auto bias_of = [&](int matrix) {
    return args.bias ? args.bias.transposed()[matrix].with_axis(0) : TensorView();
  };
  tiled_product({.x = x,
                 .w = w.slice(2, 0, outputs),
                 .up = gated ? w.slice(2, outputs, outputs) : TensorView(),
                 .bias = bias_of(0),
                 .up_bias = gated ? bias_of(1) : TensorView(),
                 .activation = args.activation,
                 .scale = args.scale,
                 .out = args.out,
                 .groups = GroupList::of_counts(args.groups, rows)});
}

}  // namespace plait::cuda
