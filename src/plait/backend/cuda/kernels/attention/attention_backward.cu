// Prepares each query's terms, and chooses the kernels for the gradients.

#include "plait/backend/cuda/kernels/attention/gradients.h"
#include "plait/backend/cuda/kernels/attention/kernels.h"

namespace plait::cuda {
namespace {

PLAIT_DEVICE float dot_of_vectors(const FloatVector& a, const FloatVector& b) {
  float sum = 0;
  PLAIT_UNROLL
  for (int i = 0; i < kVectorSize; ++i) sum += a[i] * b[i];
  return sum;
}

/// For kernels in which a team of lanes takes each head of each query.
struct QueryTeams : GradientProblem {
  static constexpr int kThreads = 256;
  static constexpr int kTeam = 4;

  struct Member {
    AttendingSequence seq;
    int head;
    int i;  // It may be beyond the queries.
    int rank;
  };

  constexpr int64_t blocks_each() const { return ceil_div(most_places * heads, kThreads / kTeam); }

  PLAIT_DEVICE Member member() const {
    const auto each = static_cast<int>(blocks_each());
    const int64_t pair = int64_t{block_index() % each} * (kThreads / kTeam) + thread_index() / kTeam;
    return {sequence(block_index() / each), static_cast<int>(pair % heads), static_cast<int>(pair / heads),
            thread_index() % kTeam};
  }

  static PLAIT_DEVICE float team_sum(float value) {
    PLAIT_UNROLL
    for (int lanes = 1; lanes < kTeam; lanes *= 2) value += shuffle_xor(value, lanes);
    return value;
  }
};

struct QueryTermsKernel : QueryTeams {
  static constexpr int kResidentBlocks = 5;

  PLAIT_DEVICE void operator()() const {
    const auto [seq, head, i, rank] = member();
    const int64_t place = seq.first_query + i;
    float product = 0;
    for (int channel = rank * kVectorSize; seq.has_query(i) && channel < dout.width; channel += kTeam * kVectorSize)
      product +=
          dot_of_vectors(dout.load(channel, seq.index, place, head), result.load(channel, seq.index, place, head));
    product = team_sum(product);
    if (rank > 0 || !seq.has_query(i)) return;
    const float query_lse = lse(seq.index, head, place);
    const float delta = (product - (dlse ? dlse(seq.index, head, place) : 0.0F)) / gain;
    const bool sees_nothing = query_lse == -kInfinity;
    const float subtracted = sees_nothing ? kInfinity : query_lse;
    terms_of(seq, head)[i] = {
        {-kScoreToPowerOf2 * subtracted, sees_nothing ? 0 : delta}, subtracted, 0, draws_of(seq, head, i)};
  }

  AttentionOperand result;
  View dlse;
};

/// For a query with a large lse, the remainder is log Σ exp(score - lse).
struct LseRemainderKernel : QueryTeams {
  /// Below this, rounding an lse changes its weights by less than one part in 100,000.
  static constexpr float kLargeLse = 256;

  PLAIT_DEVICE void operator()() const {
    const auto [seq, head, i, rank] = member();
    const float rounded = seq.has_query(i) ? terms_of(seq, head)[i].lse : 0;
    const bool large = fabsf(rounded) >= kLargeLse && fabsf(rounded) < kInfinity;
    const Interval keys = large ? seq.visible_keys({i, i + 1}) : Interval{};
    float weights = rank == 0 ? expf(sink(seq, seq.first_query + i, head, 0) - rounded) : 0;
    for (int j = static_cast<int>(keys.begin) + rank; j < keys.end; j += kTeam) {
      float product = 0;
      for (int channel = 0; channel < q.width; channel += kVectorSize) {
        product += dot_of_vectors(q.load(channel, seq.index, seq.first_query + i, head),
                                  k.load(channel, seq.index, seq.first_key + j, head / group));
      }
      weights += expf(score(seq, head, i, j, product) - rounded);
    }
    const float remainder = logf(team_sum(weights));
    // A remainder too large to be a rounding error means that the caller's lse covers other keys too, as in ring
    // attention.
    if (large && rank == 0 && fabsf(remainder) <= fabsf(rounded) * std::numeric_limits<float>::epsilon())
      terms_of(seq, head)[i].lse_remainder = remainder;
  }
};

/// A sink has a value of zero, so its gradient is -gain·Σ exp(sink - lse)·Δ. A block takes each head.
struct SinkGradientKernel : GradientProblem {
  static constexpr int kThreads = 256;

  PLAIT_DEVICE void operator()() const {
    const float sink_score = rules.sinks(block_index());
    double sum = 0;
    for (int64_t b = 0; b < sequences && sink_score != -kInfinity; ++b) {
      const AttendingSequence seq = sequence(b);
      const QueryTerms* all = terms_of(seq, block_index());
      for (int64_t i = thread_index(); i < seq.queries; i += kThreads)
        sum -= expf(sink_score - all[i].lse - all[i].lse_remainder) * all[i].quick.delta;
    }
    sum = block_reduce<kThreads>(sum, Plus());
    if (thread_index() == 0) dsinks(block_index()).set(gain * static_cast<float>(sum));
  }

  View dsinks;
};

}  // namespace

void strided_attention_backward(const StridedAttentionArgs& args, const ops::AttentionGradients& gradients) {
  GradientProblem problem{problem_of(args), gradients.dout, gradients.dq, gradients.dk, gradients.dv};
  for (const StridedSequence& each : args.sequences)
    problem.most_key_places = std::max(problem.most_key_places, each.key_places.size());
  if (!problem.hstu) {
    const TensorView& lse = args.call.lse;
    const bool packed = lse.strides[0] == 0;
    problem.lse = lse;
    problem.terms_head_stride = lse.shape[2];
    problem.terms_batch_stride = packed ? 0 : lse.shape[1] * lse.shape[2];
    problem.terms = scratch<QueryTerms>(ScratchArea::second, (packed ? 1 : lse.shape[0]) * lse.shape[1] * lse.shape[2]);
    const QueryTeams teams{problem};
    const int64_t blocks = problem.sequences * teams.blocks_each();
    launch(blocks, QueryTermsKernel{teams, args.call.out, gradients.dlse});
    // Without a bias, a large lse comes from large products, whose own rounding is as coarse.
    if (problem.rules.bias || problem.rules.alibi_slopes) launch(blocks, LseRemainderKernel{teams});
  }
  suits_tensor_cores(problem) ? tiled_gradients(problem, gradients.dk) : float_gradients(problem);
  if (gradients.dbias.size() > 0) sum_dbias(problem, gradients.dbias);
  if (gradients.dsinks) launch(problem.heads, SinkGradientKernel{problem, gradients.dsinks});
  if (problem.hstu) sum_relative_dbias(problem, *args.hstu);
}

}  // namespace plait::cuda
