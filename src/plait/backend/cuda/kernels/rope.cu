// Rotary embeddings rotate each pair of channels (a, b) by an angle. Modes differ only in where a and b lie.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/sequence_kernels.h"
#include "plait/backend/cuda/kernels/views.h"
#include "plait/backend/rope_angle.h"

namespace plait::cuda {
namespace {

constexpr int kRopeAxes = TensorView::kMaxRank - 1;

/// An entry for each of x's axes but the last.
using RopeIndices = std::array<int64_t, kRopeAxes>;

/// Numbers the rows of x, or those along some of its axes.
struct RopeRows {
  explicit RopeRows(const TensorView& x) {
    extents.fill(1);
    std::copy_n(x.shape.begin(), x.rank - 1, extents.begin());
  }

  int64_t count() const { return std::accumulate(extents.begin(), extents.end(), int64_t{1}, std::multiplies()); }

  /// Adds the row's indices to `indices`.
  template <class Index>
  constexpr RopeIndices locate(Index row, RopeIndices indices = {}) const {
    for (int axis = kRopeAxes - 1; axis >= 0; --axis) {
      if (extents[axis] == 1) continue;
      indices[axis] += row % static_cast<Index>(extents[axis]);
      row /= static_cast<Index>(extents[axis]);
    }
    return indices;
  }

  RopeIndices extents;
};

/// `kCount` neighbouring pairs.
template <int kCount>
struct RopePairs {
  std::array<float, kCount> a;
  std::array<float, kCount> b;
};

/// A tensor whose rows hold pairs. Each a is `run` channels before its b.
struct RopeOperand {
  RopeOperand(const TensorView& tensor, int row_axes, int64_t run = 1)
      : data(tensor ? tensor.data : nullptr),
        dtype(tensor.dtype),
        step(tensor.strides[std::max(tensor.rank - 1, 0)]),
        run(static_cast<int>(run)) {
    std::copy_n(tensor.strides.begin(), row_axes, strides.begin());
  }

  bool suits_vectors() const {
    int64_t bytes = reinterpret_cast<intptr_t>(data);
    for (const int64_t stride : strides) bytes |= stride * bit_width(dtype) / 8;
    return step == 1 && bytes % sizeof(Quad) == 0 && (run == 1 || run % kVectorSize == 0);
  }

  constexpr int64_t offset_of(const RopeIndices& row) const {
    int64_t offset = 0;
    for (int axis = 0; axis < kRopeAxes; ++axis) offset += row[axis] * strides[axis];
    return offset;
  }

  PLAIT_DEVICE View::Element element(const RopeIndices& row, int channel) const {
    return {data, offset_of(row) + channel * step, dtype};
  }

  /// The channel of a pair's a.
  PLAIT_DEVICE int first_channel(int pair) const { return pair + pair / run * run; }

  template <int kCount>
  PLAIT_DEVICE RopePairs<kCount> load(const RopeIndices& row, int pair) const {
    const int first = first_channel(pair);
    if constexpr (kCount == 1) {
      return {{element(row, first)}, {element(row, first + run)}};
    } else {
      const FloatVector low = load_at(element(row, first));
      const FloatVector high = load_at(element(row, first + (run == 1 ? kCount : run)));
      if (run > 1) return {low, high};
      RopePairs<kCount> pairs;
      PLAIT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        pairs.a[i] = (i < kCount / 2 ? low : high)[2 * i % kCount];
        pairs.b[i] = (i < kCount / 2 ? low : high)[2 * i % kCount + 1];
      }
      return pairs;
    }
  }

  template <int kCount>
  PLAIT_DEVICE void store(const RopeIndices& row, int pair, const RopePairs<kCount>& pairs) const {
    const int first = first_channel(pair);
    if constexpr (kCount == 1) {
      element(row, first).set(pairs.a[0]);
      element(row, first + run).set(pairs.b[0]);
    } else {
      FloatVector low = pairs.a;
      FloatVector high = pairs.b;
      PLAIT_UNROLL
      for (int i = 0; run == 1 && i < kCount; ++i) {
        low[i] = (i % 2 == 0 ? pairs.a : pairs.b)[i / 2];
        high[i] = (i % 2 == 0 ? pairs.a : pairs.b)[(kCount + i) / 2];
      }
      store_at(element(row, first), low);
      store_at(element(row, first + (run == 1 ? kCount : run)), high);
    }
  }

  static PLAIT_DEVICE FloatVector load_at(const View::Element& first) {
    if (first.dtype == DType::f32) return load_vector(&first.as<float>());
    return first.dtype == DType::bf16 ? load_vector(&first.as<Bf16>()) : load_vector(&first.as<F16>());
  }

  static PLAIT_DEVICE void store_at(const View::Element& first, const FloatVector& x) {
    if (first.dtype == DType::f32) return store_vector(&first.as<float>(), x);
    first.dtype == DType::bf16 ? store_vector(&first.as<Bf16>(), x) : store_vector(&first.as<F16>(), x);
  }

  void* data;
  DType dtype;
  int64_t step;  // From one channel to the next.
  int run;
  RopeIndices strides{};
};

/// Views a call's tensors, of which `like` is any with x's shape.
struct RopeLayout {
  RopeOperand rotated(const TensorView& tensor) const { return {tensor, like.rank - 1, run()}; }
  RopeOperand unrotated(const TensorView& tensor) const {
    return {tensor, like.rank - 1, call.mode == ops::RopeMode::interleave_half ? 1 : run()};
  }
  RopeOperand table(const TensorView& tensor) const { return {tensor, call.positions ? 1 : like.rank - 1, run()}; }
  RopeOperand positions() const { return {call.positions, like.rank - 1}; }

  int64_t run() const { return call.cos.width() / call.chunks; }

  const ops::Rope& call;
  const TensorView& like;
};

struct RotationOperands {
  RopeRows rows;
  RopeOperand x;
  RopeOperand cosines;
  RopeOperand sines;
  RopeOperand out;
  RopeOperand positions;
  bool backwards;
  int pairs;
  int64_t all_pairs;
};

/// out = x∘cos + rot(x)∘sin, or backwards, x∘cos - rot(x∘sin). A thread has `kCount` pairs.
template <int kCount, class Index>
struct RotationKernel : RotationOperands {
  static constexpr int kThreads = 128;

  PLAIT_DEVICE void operator()() const {
    const int64_t first = (int64_t{block_index()} * kThreads + thread_index()) * kCount;
    if (first >= all_pairs) return;
    const RopeIndices row = rows.locate(static_cast<Index>(first) / pairs);
    const auto pair = static_cast<int>(static_cast<Index>(first) % pairs);
    const RopeIndices angles = positions.data != nullptr ? RopeIndices{positions.element(row, 0).index()} : row;
    const auto in = x.load<kCount>(row, pair);
    const auto cos = cosines.load<kCount>(angles, pair);
    const auto sin = sines.load<kCount>(angles, pair);
    RopePairs<kCount> turned;
    PLAIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      turned.a[i] = fmaf(in.a[i], cos.a[i], in.b[i] * (backwards ? sin.b[i] : -sin.a[i]));
      turned.b[i] = fmaf(in.b[i], cos.b[i], in.a[i] * (backwards ? -sin.a[i] : sin.b[i]));
    }
    out.store(row, pair, turned);
  }
};

void rotate_pairs(const ops::Rope& call, bool backwards, TensorView x, const TensorView& out) {
  const int64_t channels = call.cos.width();
  if (x.size() == 0) return;
  if (out.data != x.data) {
    const auto rest = [&](const TensorView& all) { return all.slice(all.rank - 1, channels, x.width() - channels); };
    convert(rest(x), rest(out));
  }
  if (channels == 0) return;

  // This mode moves channels, so in place, one thread would write what another has yet to read.
  if (call.mode == ops::RopeMode::interleave_half && out.data == x.data) {
    x.data = scratch_bytes(ScratchArea::first, x.size() * bit_width(x.dtype) / 8);
    for (int64_t axis = x.rank - 1, stride = 1; axis >= 0; stride *= x.shape[axis--]) x.strides[axis] = stride;
    convert(out, x);
  }

  const RopeLayout layout{call, x};
  const RotationOperands all{RopeRows(x),
                             backwards ? layout.rotated(x) : layout.unrotated(x),
                             layout.table(call.cos),
                             layout.table(call.sin),
                             backwards ? layout.unrotated(out) : layout.rotated(out),
                             layout.positions(),
                             backwards,
                             static_cast<int>(channels / 2),
                             x.size() / x.width() * channels / 2};
  using Vectors = RotationKernel<kVectorSize, uint32_t>;
  using Singles = RotationKernel<1, int64_t>;
  if (all.pairs % kVectorSize == 0 && all.all_pairs <= std::numeric_limits<uint32_t>::max() &&
      std::ranges::all_of(std::array{all.x, all.cosines, all.sines, all.out}, &RopeOperand::suits_vectors))
    return launch(ceil_div(all.all_pairs / kVectorSize, Vectors::kThreads), Vectors{all});
  launch(ceil_div(all.all_pairs, Singles::kThreads), Singles{all});
}

/// dcos = Σ dout∘x and dsin = Σ dout∘rot(x), over the rows of x that use a row of the tables, in a fixed order.
struct TableGradients {
  PLAIT_DEVICE void operator()(int64_t entry, int64_t pair) const {
    const Interval users = starts != nullptr ? Interval{starts[entry], starts[entry + 1]} : Interval{entry, entry + 1};
    RopePairs<1> cos{};
    RopePairs<1> sin{};
    for (int64_t user = users.begin; user < users.end; ++user) {
      const RopeIndices first = distinct.locate(starts != nullptr ? by_position[user] : user);
      for (int64_t repeat = 0; repeat < repeats; ++repeat) {
        const RopeIndices row = repeated.locate(repeat, first);
        const auto in = x.load<1>(row, pair);
        const auto d = dout.load<1>(row, pair);
        cos = {{cos.a[0] + d.a[0] * in.a[0]}, {cos.b[0] + d.b[0] * in.b[0]}};
        sin = {{sin.a[0] - d.a[0] * in.b[0]}, {sin.b[0] + d.b[0] * in.a[0]}};
      }
    }
    const RopeIndices row = starts != nullptr ? RopeIndices{entry} : distinct.locate(entry);
    dcos.store(row, pair, cos);
    dsin.store(row, pair, sin);
  }

  RopeRows distinct;  // The axes along which the angles vary.
  RopeRows repeated;  // The others.
  int64_t repeats;
  RopeOperand x;
  RopeOperand dout;
  RopeOperand dcos;
  RopeOperand dsin;
  // With positions: the distinct rows sorted by theirs, and where each position starts among them.
  const int64_t* by_position = nullptr;
  const int64_t* starts = nullptr;
};

/// A counting sort on the host, which has already waited for the positions in order to check them.
void sort_by_position(const RopeLayout& layout, TableGradients& sums) {
  const Interval bytes = footprint(layout.call.positions);
  std::vector<int64_t> memory(ceil_div(bytes.size(), sizeof(int64_t)));
  read_back(memory.data(), layout.call.positions.address() + bytes.begin, bytes.size());
  TensorView positions = layout.call.positions;
  positions.data = reinterpret_cast<std::byte*>(memory.data()) - bytes.begin;
  const auto position_of = [&, strided = layout.positions()](int64_t row) {
    return index_at(positions, strided.offset_of(sums.distinct.locate(row)));
  };

  const int64_t entries = layout.call.cos.shape[0];
  const int64_t rows = sums.distinct.count();
  std::vector<int64_t> lists(entries + 1 + rows);
  for (int64_t row = 0; row < rows; ++row) ++lists[position_of(row)];
  std::partial_sum(lists.begin(), lists.begin() + entries + 1, lists.begin());
  for (int64_t row = rows - 1; row >= 0; --row) lists[entries + 1 + --lists[position_of(row)]] = row;
  auto* on_gpu = scratch<int64_t>(ScratchArea::second, std::ssize(lists));
  queue_copy(on_gpu, lists.data(), std::ssize(lists) * sizeof(int64_t));
  sums.starts = on_gpu;
  sums.by_position = on_gpu + entries + 1;
}

void find_table_gradients(const ops::Rope& call, const ops::RopeGradients& gradients) {
  const RopeLayout layout{call, call.x};
  RopeRows distinct(call.x);
  RopeRows repeated(call.x);
  const RopeIndices strides = (call.positions ? layout.positions() : layout.table(gradients.dcos)).strides;
  for (int axis = 0; axis < kRopeAxes; ++axis) (strides[axis] == 0 ? distinct : repeated).extents[axis] = 1;
  TableGradients sums{distinct,
                      repeated,
                      repeated.count(),
                      layout.unrotated(call.x),
                      layout.rotated(gradients.dout),
                      layout.table(gradients.dcos),
                      layout.table(gradients.dsin)};
  if (call.positions) sort_by_position(layout, sums);
  for_elements(call.positions ? call.cos.shape[0] : distinct.count(), call.cos.width() / 2, sums);
}

}  // namespace

void rope_table(const RopeTableArgs& args) {
  const int32_t* positions = args.positions.data();
  const int32_t* regimes = args.regimes.empty() ? nullptr : args.regimes.data();
  const View frequencies(args.frequencies);
  const View cosines(args.cos);
  const View sines(args.sin);
  const int64_t pairs = args.frequencies.width();
  const float magnitude = args.magnitude;
  const int64_t last_set = args.frequencies.shape[0] - 1;
  const DynamicRope dynamic = args.dynamic;
  for_elements(args.cos, [=] PLAIT_LAMBDA(int64_t token, int64_t i) {
    const int32_t regime = regimes != nullptr ? regimes[token] : 0;
    const float frequency = frequencies(regime < last_set ? regime : last_set, i % pairs);
    const float angle = rope_angle(positions[token], regime, frequency, dynamic, i % pairs, pairs);
    cosines(token, i).set(magnitude * cosf(angle));
    sines(token, i).set(magnitude * sinf(angle));
  });
}

void rope(const ops::Rope& call) { rotate_pairs(call, /*backwards=*/false, call.x, call.out); }

void rope_backward(const ops::Rope& call, const ops::RopeGradients& gradients) {
  if (gradients.dcos.size() > 0 && call.x.size() > 0) find_table_gradients(call, gradients);
  rotate_pairs(call, /*backwards=*/true, gradients.dout, gradients.dx);
}

}  // namespace plait::cuda
