#pragma once

#include "plait/backend/operators/common.h"

namespace plait::ops {

/// Consecutive groups, as one of two lists of G entries.
struct Groups {
  TensorView counts;
  TensorView ends;
  /// The caller vouches for the list, so one on a GPU is not waited for. Rows past the groups give 0, in `ffn` too.
  bool trusted = false;
};

enum class Split : uint8_t { m, k, none };

/// out_g = activation(x_g·w_g + bias_g)
///
///   split   x        w          bias    out
///   m       [M, K]   [G, K, N]  [G, N]  [M, N]
///   k       [M, K]   [K, N]     [G, N]  [G, M, N]
///   none    [M, K]   [K, N]     [N]     [M, N]
///
/// A scale or offset of w is broadcast to the shape of a bias, or has w's axes with fewer rows, for blocks along K.
/// Those of x are broadcast to x. If both are int8, with no offset and no scale that varies along K, sums are exact;
/// the bias may then be int32, which is added before scaling, and without scales `out` may be int32.
struct GroupedMatmul {
  Quantized x;
  Quantized w;
  Groups groups;
  TensorView out;
  Split split = Split::m;
  TensorView bias;
  Activation activation = Activation::none;
  StaticQuant quant;  // For an int8 `out`, broadcast to the shape of a bias.
};

/// All but `dout` are optional. The call's `out` is not used.
struct GroupedMatmulGradients {
  TensorView dout;
  TensorView dx;
  TensorView dw;
  TensorView dbias;
};

/// Which half of w1's outputs is the gate. The activation applies to the gate, which then multiplies the other half.
enum class Gate : uint8_t { none, first, second };

/// out = activation(x·w1 + b1)·w2 + b2. With groups, each parameter has a first axis of G.
struct Ffn {
  Quantized x;   // [M, H]
  Quantized w1;  // [H, F], or gated, [H, 2F]
  Quantized w2;  // [F, H']
  TensorView out;
  Activation activation = Activation::gelu;
  Gate gate = Gate::none;
  Groups groups;
  TensorView b1;
  TensorView b2;
  StaticQuant quant;  // For the hidden values, whose levels w2 then multiplies as they are.
};

/// All but `dout` are optional. The call's `out` is not used.
struct FfnGradients {
  TensorView dout;
  TensorView dx;
  TensorView dw1;
  TensorView dw2;
  TensorView db1;
  TensorView db2;
};

}  // namespace plait::ops
