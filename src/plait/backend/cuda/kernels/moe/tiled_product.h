#pragma once

#include "plait/backend/cuda/kernels/moe/group_list.h"
#include "plait/backend/operators/common.h"

namespace plait::cuda {

/// out = activation(scale·(x·w + bias)), or with `up`, that times scale·(x·up + up_bias), for each group. x and the
/// weights have one 16-bit type. "Vectors" is the axis that must consist of whole, aligned vectors.
///
///   groups of   x        vectors   w, up       vectors   out
///   rows        [M, K]   K         [G, K, N]   K or N    [M, N], with zeros past the groups
///   inputs      [M, K]   M         [K, N]      N         [G, M, N]
struct TiledProduct {
  TensorView x;
  TensorView w;
  TensorView up;    // With the strides of w.
  TensorView bias;  // Optional: broadcast to [G, M, N].
  TensorView up_bias;
  Activation activation = Activation::none;
  float scale = 1;
  TensorView out;
  GroupList groups;

  bool groups_inputs() const { return out.rank == 3; }
};

void tiled_product(const TiledProduct& product);

}  // namespace plait::cuda
