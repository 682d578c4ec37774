// Attention for one head of one query, over one split of the keys. For each tile, every thread scores one key, and then
// sums one vector of channels over some of the values.

#include "plait/backend/cuda/kernels/attention/attention.h"
#include "plait/backend/cuda/kernels/loops.h"

namespace plait::cuda {
namespace {

template <class T>
struct VectorAddress {
  const T* row;
  int channel;
};

/// Calls `use(i, the vector at locate(i))` for each i below `count`, with many loads in flight at once.
template <class T, class Locate, class Use>
PLAIT_DEVICE void for_each_vector(const AttentionOperand& tensor, int count, const Locate& locate, const Use& use) {
  if (!tensor.has_only_vectors()) {
    PLAIT_NO_UNROLL
    for (int i = 0; i < count; ++i) use(i, tensor.load(locate(i).row, locate(i).channel));
    return;
  }
  constexpr int kTogether = 8;
  for (int first = 0; first < count; first += kTogether) {
    std::array<FloatVector, kTogether> vectors;
    PLAIT_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const VectorAddress<T> at = locate(std::min(first + i, count - 1));
      vectors[i] = load_vector(at.row + at.channel);
    }
    PLAIT_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      if (first + i < count) use(first + i, vectors[i]);
    }
  }
}

template <class T>
struct SplitAttentionKernel : AttentionProblem {
  static constexpr int kThreads = 128;
  static constexpr int kResidentBlocks = 3;

  struct SharedMemory {
    std::array<FloatVector, KvPages::kMaxHeadDim / kVectorSize> query;
    std::array<float, kThreads> weights;  // Negative for a hidden key, whose value may be NaN.
    std::array<const T*, kThreads> values;
    std::array<FloatVector, kThreads> sums;
  };

  /// Rounds a query as tensor cores would, so that decoding agrees with prefill.
  static PLAIT_DEVICE FloatVector rounded(FloatVector vector) {
    if constexpr (!std::is_same_v<T, float>) {
      PLAIT_UNROLL
      for (float& x : vector) x = widened(narrowed<T>(x));
    }
    return vector;
  }

  PLAIT_DEVICE float dot(const SharedMemory& shared, const T* key) const {
    FloatVector sums{};
    for_each_vector<T>(
        k, static_cast<int>(ceil_div(k.width, kVectorSize)),
        [&](int i) { return VectorAddress<T>{key, i * kVectorSize}; },
        [&](int i, const FloatVector& vector) {
          PLAIT_UNROLL
          for (int c = 0; c < kVectorSize; ++c) sums[c] += shared.query[i][c] * vector[c];
        });
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
  }

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    const int thread = thread_index();
    const int64_t head = block_index() % heads;
    const int64_t split = block_index() / heads % splits;
    const int64_t slot = block_index() / heads / splits;
    const AttendingSequence seq = sequence(slot / most_places);
    const int64_t place = seq.query_places.begin + slot % most_places;
    if (place >= seq.query_places.end) return;
    if (thread * kVectorSize < q.width)
      shared.query[thread] = rounded(query<T>(seq, place, head, thread * kVectorSize));
    sync_block();

    const int vectors = std::max(static_cast<int>(ceil_div(v.width, kVectorSize)), 1);
    const int teams = kThreads / vectors;   // Team t sums the values t, t + teams, and so on.
    const int own_team = thread / vectors;  // If the last team is incomplete, its sums are never read.
    const Interval keys = split_of(seq.keys_for({place, place + 1}), split, kThreads);
    float max_score = sink(seq, place, head, split);
    float exp_sum = thread == 0 && max_score != -kInfinity ? 1 : 0;  // Over this thread's keys.
    FloatVector sums{};
    for (int64_t first = keys.begin; first < keys.end; first += kThreads) {
      const int64_t j = first + thread;
      const bool live = j < keys.end;
      const float own_score =
          live ? score(seq, head, place - seq.first_query, j, dot(shared, row_of<T>(k, seq, head / group, j)))
               : -kInfinity;
      const float new_max = fmaxf(max_score, block_reduce<kThreads>(own_score, Max()));
      const float rescale = expf(max_score - base_for(new_max));
      max_score = new_max;
      const float own_weight = expf(own_score - base_for(max_score));
      shared.weights[thread] = own_score == -kInfinity ? -1 : own_weight;
      shared.values[thread] = live ? row_of<T>(v, seq, head / group, j) : nullptr;
      exp_sum = rescale * exp_sum + own_weight;
      sync_block();

      PLAIT_UNROLL
      for (float& sum : sums) sum *= rescale;
      const int count = static_cast<int>(std::min<int64_t>(keys.end - first, +kThreads));
      for_each_vector<T>(
          v, (count - own_team + teams - 1) / teams,
          [&](int i) { return VectorAddress<T>{shared.values[own_team + i * teams], thread % vectors * kVectorSize}; },
          [&](int i, const FloatVector& value) {
            const float weight = shared.weights[own_team + i * teams];
            if (weight < 0) return;
            PLAIT_UNROLL
            for (int c = 0; c < kVectorSize; ++c) sums[c] += weight * value[c];
          });
    }

    shared.sums[thread] = sums;
    exp_sum = block_reduce<kThreads>(exp_sum, Plus());
    for (int channel = thread; channel < v.width; channel += kThreads) {
      float sum = 0;
      for (int team = 0; team < teams; ++team)
        sum += shared.sums[team * vectors + channel / kVectorSize][channel % kVectorSize];
      write(split, seq.index, place, head, channel, sum, exp_sum);
    }
    if (thread == 0) write_lse(split, seq.index, place, head, max_score, exp_sum);
  }
};

int64_t query_heads_in(const AttentionProblem& problem) {
  return problem.sequences * problem.most_places * problem.heads;
}

}  // namespace

AttentionKernel split_attention(const AttentionProblem& problem) {
  const auto launch_splits = [](const AttentionProblem& split) {
    visit_float_type(split.k.dtype,
                     [&]<class T>(T) { launch(query_heads_in(split) * split.splits, SplitAttentionKernel<T>{split}); });
  };
  return {launch_splits, query_heads_in(problem)};
}

}  // namespace plait::cuda
