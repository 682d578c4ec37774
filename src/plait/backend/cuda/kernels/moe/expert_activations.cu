// What comes between an expert's two matmuls, where the first one's epilogue cannot do it.

#include <cmath>
#include <numbers>

#include "plait/backend/cuda/kernels/matmul/epilogue.h"
#include "plait/backend/cuda/kernels/moe/group_list.h"
#include "plait/backend/cuda/kernels/moe/kernels.h"
#include "plait/backend/cuda/kernels/moe/row_pieces.h"

namespace plait::cuda {
namespace {

/// A block for each row.
struct ClampedSwigluKernel {
  static constexpr int kThreads = 256;
  using SharedMemory = GroupList::Group;

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    const int row = block_index();
    const int group = groups.with_band<kThreads>(shared, row, [](int rows) { return rows; }).index;
    if (group == groups.count) return;
    const auto biased = [&](int64_t i) { return x(row, i).as<float>() + bias(group, i).as<float>(); };
    ThreadBlock<kThreads>::each(
        width, [&](int64_t i) { return std::array{biased(2 * i), biased(2 * i + 1)}; },
        [&](int64_t i, const std::array<float, 2>& pair) {
          const float g = pair[0] > limit ? limit : pair[0];
          const float u = pair[1] > limit ? limit : pair[1] < -limit ? -limit : pair[1];
          out(row, i).as<float>() = g / (1 + expf(-alpha * g)) * (u + 1);
        });
  }

  View x;
  View bias;
  View out;
  GroupList groups;
  int64_t width;
  float alpha;
  float limit;
};

/// The activation's derivative.
PLAIT_DEVICE float activation_slope(Activation activation, float x) {
  constexpr float kRootOfHalf = 1 / std::numbers::sqrt2_v<float>;
  if (activation == Activation::none) return 1;
  if (activation == Activation::relu) return x <= 0 ? 0 : 1;
  if (activation == Activation::gelu)
    return erfcf(-x * kRootOfHalf) / 2 + x * expf(-x * x / 2) * (std::numbers::inv_sqrtpi_v<float> * kRootOfHalf);
  // The others are x·sigmoid(z), where z = gain·(x + cubic·x³).
  const float gain = activation == Activation::silu        ? 1
                     : activation == Activation::fast_gelu ? kFastGeluGain
                                                           : kGeluGain;
  const float square = activation == Activation::gelu_tanh ? kGeluCubic * x * x : 0;
  const float z = gain * x * (1 + square);
  return (1 + x * gain * (1 + 3 * square) / (1 + expf(z))) / (1 + expf(-z));
}

template <class Piece>
void differentiate_activation(const ActivationBackwardArgs& args) {
  const FlatView z(args.z);
  const FlatView up(args.up, args.z);
  const FlatView dh(args.dh, args.z);
  const FlatView h(args.h, args.z);
  const Activation activation = args.activation;
  const bool gated = static_cast<bool>(args.up);
  const bool wants_h = static_cast<bool>(args.h);
  const int64_t width = args.z.width();
  for_pieces<Piece>(args.z.size() / width, width, [=] PLAIT_LAMBDA(int64_t row, int64_t column) {
    using Floats = typename Piece::Floats;
    Floats zs = Piece::load(z(row, column));
    Floats ups = gated ? Piece::load(up(row, column)) : Floats{};
    Floats hs = Piece::load(dh(row, column));
    PLAIT_UNROLL
    for (int i = 0; i < Piece::kSize; ++i) {
      const float factor = gated ? ups[i] : 1;
      const float y = activate(activation, zs[i]);
      zs[i] = hs[i] * factor * activation_slope(activation, zs[i]);
      ups[i] = hs[i] * y;
      hs[i] = y * factor;
    }
    Piece::store(z(row, column), zs);
    if (gated) Piece::store(up(row, column), ups);
    if (wants_h) Piece::store(h(row, column), hs);
  });
}

}  // namespace

void clamped_swiglu(const ClampedSwigluArgs& args) {
  const int64_t rows = args.x.shape[0];
  launch(rows, ClampedSwigluKernel{args.x, args.bias, args.out, GroupList::of_counts(args.groups, rows),
                                   args.out.width(), args.alpha, args.limit});
}

void activation_backward(const ActivationBackwardArgs& args) {
  if (args.z.size() == 0) return;
  visit_row_piece({args.z, args.up, args.dh, args.h},
                  [&]<class Piece>(Piece) { differentiate_activation<Piece>(args); });
}

}  // namespace plait::cuda
