#pragma once

#include <algorithm>
#include <cmath>

#include "plait/backend/cpu/kernels/matmul/panels.h"
#include "plait/backend/cpu/simd/math.h"

namespace plait::cpu::PLAIT_ISA {

/// The online softmax of one query over some of its keys, before normalisation. With weights w = exp(score -
/// max_score), it holds Σw·value and Σw. It views `floats_needed(width)` floats, where `width` is a multiple of
/// `kLanes`.
class SoftmaxAccumulator {
 public:
  static constexpr int64_t floats_needed(int64_t width) { return width + kLanes; }

  SoftmaxAccumulator(float* memory, int64_t width) : values_(memory), width_(width) {}

  /// Resets to the state of having seen no keys. A sink is a score whose value is zero; -inf means none.
  void start(float sink = -kInfinity) const {
    std::fill_n(values_, width_, 0.0F);
    max_score() = sink;
    exp_sum() = sink == -kInfinity ? 0 : 1;
  }

  /// Starts afresh from `blocks` blocks of scores, handing each block's weights to `use`. The caller then sets the
  /// values to the weighted sum.
  template <class Use>
  void compute_weights(const float* scores, int64_t blocks, float scale, const Use& use) const {
    Floats lane_maxima = splat(-kInfinity);
    for (int64_t i = 0; i < blocks * kBlock; i += 2 * kLanes) {
      lane_maxima = max(lane_maxima, max(load(scores + i), load(scores + i + kLanes)));
    }
    const float highest = std::max(max_lane(lane_maxima), std::numeric_limits<float>::lowest());
    Floats lane_sums{};
    for (int64_t block = 0; block < blocks; ++block) {
      DenseInput weights;
#pragma GCC unroll 8
      for (int i = 0; i < kBlock / kLanes; ++i) {
        weights[i] = exp_nonpositive((load(scores + block * kBlock + i * kLanes) - highest) * scale);
        lane_sums += weights[i];
      }
      use(block, weights);
    }
    max_score() = highest * scale;
    exp_sum() = sum_lanes(lane_sums);
  }

  /// Like `compute_weights`, for weights that need no softmax. Every `max_score` is then 0, so `fold` simply adds.
  template <class Use>
  void use_raw_weights(const float* weights, int64_t blocks, const Use& use) const {
    for (int64_t block = 0; block < blocks; ++block) use(block, load<DenseInput>(weights + block * kBlock));
    set_normalized(0);
  }

  /// Merges in the keys that `next` has seen.
  void fold(const SoftmaxAccumulator& next) const {
    if (next.exp_sum() == 0) return;
    const Floats decay = exp_nonpositive(-abs(splat(max_score() - next.max_score())));
    const bool next_is_higher = next.max_score() > max_score();
    const Floats own_rescale = next_is_higher ? decay : splat(1.0F);
    const Floats next_rescale = next_is_higher ? splat(1.0F) : decay;
    for (int64_t i = 0; i < width_; i += kLanes) {
      store(values_ + i, fma(load(values_ + i), own_rescale, load(next.values_ + i) * next_rescale));
    }
    exp_sum() = exp_sum() * own_rescale[0] + next.exp_sum() * next_rescale[0];
    max_score() = std::max(max_score(), next.max_score());
  }

  /// Treats the stored values as an already normalised result, with this logarithm of Σexp(score).
  void set_normalized(float log_sum_exp) const {
    max_score() = log_sum_exp;
    exp_sum() = 1;
  }

  /// A function that gives the vector of the normalised result at a channel. With no keys, that is 0.
  auto mean() const {
    return [values = values_, inverse = exp_sum() != 0 ? 1 / exp_sum() : 0](int64_t channel) {
      return load(values + channel) * inverse;
    };
  }
  float log_sum_exp() const { return max_score() + std::log(exp_sum()); }
  /// log_sum_exp() - base, without the rounding error that a large `max_score` causes.
  float log_sum_exp_minus(float base) const { return (max_score() - base) + std::log(exp_sum()); }

 private:
  float& max_score() const { return values_[width_]; }
  float& exp_sum() const { return values_[width_ + 1]; }

  float* values_;
  int64_t width_;
};

}  // namespace plait::cpu::PLAIT_ISA
