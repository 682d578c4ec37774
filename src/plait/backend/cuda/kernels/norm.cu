#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/matmul/unfinished_sums.h"

namespace plait::cuda {
namespace {

/// A block for each row of each head. A thread keeps its first vector in registers, and reads back only what it wrote
/// itself.
template <int kBlockThreads>
struct NormKernel {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kStride = kThreads * kVectorSize;
  static constexpr bool kAwaitsEarlierKernels = true;

  PLAIT_DEVICE void operator()() const {
    const int row = block_index() / heads;
    const int head = block_index() % heads;
    const int first = thread_index() * kVectorSize;
    const auto width = static_cast<int>(input.width);
    for (int i = first; i < width && block_index() == 0; i += kStride) {
      prefetch(static_cast<const float*>(gain.data) + i);
      if (bias) prefetch(static_cast<const float*>(bias.data) + i);
    }
    await_earlier_kernels();

    FloatVector held{};
    for (int i = first; i < width && (pending.sums || i == first); i += kStride) {
      const FloatVector x = pending.sums ? pending.finished(row, i) : input.load(i, row, head);
      if (pending.sums) input.store(x, i, row, head);
      if (i == first) held = x;
    }
    const FloatVector held_gain = first < width ? gain.load(first, 0) : FloatVector{};
    const auto vector_at = [&](int i) { return i == first ? held : input.load(i, row, head); };
    const auto mean_of = [&](const auto& term) {
      float sum = 0;
      for (int i = first; i < width; i += kStride) {
        const FloatVector x = vector_at(i);
        PLAIT_UNROLL
        for (int c = 0; c < kVectorSize; ++c) sum += i + c < width ? term(x[c]) : 0;
      }
      return block_reduce<kThreads>(sum, Plus()) / static_cast<float>(width);
    };
    const float mean = centred ? mean_of([](float x) { return x; }) : 0;
    const float scale = 1 / sqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + epsilon);
    for (int i = first; i < width; i += kStride) {
      const FloatVector y =
          map_vectors([&](float x, float g, float b) { return (x - mean) * scale * g + b; }, vector_at(i),
                      i == first ? held_gain : gain.load(i, 0), bias ? bias.load(i, 0) : FloatVector{});
      out.store(residual ? map_vectors(Plus(), y, residual.load(i, row, head)) : y, i, row, head);
    }
  }

  UnfinishedSums pending;  // Optional
  VectorView input;
  VectorView residual;  // Optional
  VectorView out;
  VectorView gain;
  VectorView bias;  // Optional
  int heads;
  bool centred;
  float epsilon;
};

template <int kThreads>
void launch_norm(const UnfinishedSums& pending, const NormArgs& args) {
  const int heads = args.x.rank == 3 ? static_cast<int>(args.x.shape[1]) : 1;
  launch(args.x.shape[0] * heads, NormKernel<kThreads>{pending, args.x, args.residual, args.out, args.gain, args.bias,
                                                       heads, args.centred, args.epsilon});
}

}  // namespace

void finish_and_norm(const UnfinishedSums& pending, const NormArgs& args) {
  if (args.x.width() <= kWarp * kVectorSize) return launch_norm<kWarp>(pending, args);
  args.x.width() <= 128 * kVectorSize ? launch_norm<128>(pending, args) : launch_norm<512>(pending, args);
}

void norm(const NormArgs& args) { finish_and_norm({}, args); }

}  // namespace plait::cuda
