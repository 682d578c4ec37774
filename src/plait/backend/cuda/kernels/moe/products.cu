#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/matmul/library_matmul.h"
#include "plait/backend/cuda/kernels/moe/kernels.h"

namespace plait::cuda {

void products(std::span<const Product> list) {
  for (const Product& product : list) {
    const TensorView& up = product.up.w.values;
    const int64_t rows = product.out.shape[0];
    const TensorView both = scratch_matrix(ScratchArea::third, DType::f32, (up ? 2 : 1) * rows, product.out.width());
    const TensorView sums = both.slice(0, 0, rows);
    const TensorView up_sums = both.slice(0, both.shape[0] - rows, rows);
    multiply(product.x.values, product.linear.w.values, sums);
    if (up) multiply(product.x.values, up, up_sums);
    finish(sums, up_sums,
           {.bias = product.linear.bias,
            .up_bias = product.up.bias,
            .out = product.out,
            .activation = product.activation,
            .gated = static_cast<bool>(up)});
  }
}

}  // namespace plait::cuda
