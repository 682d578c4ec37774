#pragma once

#include <cmath>
#include <numbers>

#include "plait/backend/activation_constants.h"
#include "plait/backend/cuda/kernels/views.h"
#include "plait/backend/operands.h"

namespace plait::cuda {

PLAIT_DEVICE float activate(Activation activation, float x) {
  if (activation == Activation::none) return x;
  if (activation == Activation::relu) return x < 0 ? 0 : x;
  if (activation == Activation::gelu) return x / 2 * erfcf(-x / std::numbers::sqrt2_v<float>);
  // The others are x·sigmoid(z).
  const float z = activation == Activation::silu        ? x
                  : activation == Activation::fast_gelu ? kFastGeluGain * x
                                                        : kGeluGain * (x + kGeluCubic * x * x * x);
  return x / (1 + expf(-z));
}

/// Turns a matmul's sums into its result, as `MatmulArgs` defines it.
struct Epilogue {
  static Epilogue of(const MatmulArgs& args) {
    const bool gated = args.weights.gated;
    const bool has_row_biases = args.bias.rank == 3;
    const auto bias_of = [&](int64_t matrix) {
      return has_row_biases ? args.bias.transposed(0, 1)[matrix] : args.bias.slice(0, matrix, 1);
    };
    return {args.bias ? bias_of(0) : TensorView(),
            gated && args.bias ? bias_of(1) : TensorView(),
            args.residual,
            args.out,
            args.activation,
            gated,
            args.scale,
            has_row_biases};
  }

  /// Without the residual, for sums to which the biases have been added.
  PLAIT_DEVICE float activated(float sum, float up_sum) const {
    const float y = activate(activation, scale * sum);
    return gated ? y * (scale * up_sum) : y;
  }

  PLAIT_DEVICE float operator()(int64_t row, int64_t column, float sum, float up_sum) const {
    const int64_t bias_row = has_row_biases ? row : 0;
    const float skipped = residual ? residual(row, column) : -0.0F;
    return activated(bias ? sum + bias(bias_row, column) : sum, up_bias ? up_sum + up_bias(bias_row, column) : up_sum) +
           skipped;
  }

  bool changes_nothing() const { return !bias && !residual && activation == Activation::none && !gated && scale == 1; }

  View bias;
  View up_bias;
  View residual;
  View out;
  Activation activation = Activation::none;
  bool gated = false;
  float scale = 1;
  bool has_row_biases = false;
};

}  // namespace plait::cuda
