#pragma once

#include "plait/backend/operators/common.h"

namespace plait::ops {

/// Sorts the pairs (token, k) by expert, stably, and copies each one's token to a row.
struct MoePermute {
  TensorView x;           // [T, H]
  TensorView expert_ids;  // [T, K]. -1 is unrouted.
  TensorView rows;        // [R, H] for the first R pairs, or [E, C, H] for each expert's first C. Spare rows are zero.
  TensorView row_of;      // [T, K]. -1 if dropped.
  TensorView counts;      // [E], after dropping.
  TensorView offered;     // Optional: [E], before dropping.

  // int8 rows need one of these:
  StaticQuant quant;  // Scalars.
  TensorView scales;  // An output, f32, shaped as `rows` with one channel.
  TensorView smooth;  // Optional with `scales`: broadcast to [E, H].

  /// The caller vouches for the indices, so those on a GPU are not waited for. One out of range then counts as -1.
  bool trusted = false;
};

/// out[t] = skip1[t] + skip2[t] + Σₖ weights[t, k]·(rows[row_of[t, k]] + bias[expert_ids[t, k]])
struct MoeUnpermute {
  TensorView rows;    // [R, H]
  TensorView row_of;  // [T, K]
  TensorView out;     // [T, H]. May be a skip.
  TensorView weights;
  TensorView bias;  // [E, H], with `expert_ids`.
  TensorView expert_ids;
  TensorView skip1;
  TensorView skip2;
  /// The caller vouches for the indices, so those on a GPU are not waited for. One out of range then counts as -1.
  bool trusted = false;
};

/// All but `dout` are optional. A skip's gradient is `dout` itself. The call's `out` and skips are not used.
struct MoeUnpermuteGradients {
  TensorView dout;
  TensorView drows;
  TensorView dweights;
  TensorView dbias;
};

/// Scales exp(cost) until its rows sum to 1/R and its columns to 1/C.
struct Sinkhorn {
  TensorView cost;  // [R, C]
  TensorView out;
  float tol = 1e-4F;
  int64_t max_iters = 1000;
};

}  // namespace plait::ops
