// Prepares each query's terms, and chooses the kernels for the gradients.

#include "plait/backend/cuda/kernels/attention/gradients.h"
#include "plait/backend/cuda/kernels/attention/kernels.h"

namespace plait::cuda {
namespace {

PLAIT_DEVICE float dot_of_rows(const OperandRow& a, const OperandRow& b, int first, int step) {
  float sum = 0;
  for (int channel = first; a.has(channel); channel += step) {
    const FloatVector terms = map_vectors([](float x, float y) { return x * y; }, a.load(channel), b.load(channel));
    sum += terms[0] + terms[1] + terms[2] + terms[3] + terms[4] + terms[5] + terms[6] + terms[7];
  }
  return sum;
}

/// A team of lanes takes each head of each query.
struct QueryTermsKernel : GradientProblem {
  static constexpr int kThreads = 256;
  static constexpr int kTeam = 4;
  /// Below this, rounding an lse changes its weights by less than one part in 100,000.
  static constexpr float kLargeLse = 256;

  constexpr int64_t blocks_each() const { return ceil_div(most_places * heads, kThreads / kTeam); }

  static PLAIT_DEVICE float team_sum(float value) {
    PLAIT_UNROLL
    for (int lanes = 1; lanes < kTeam; lanes *= 2) value += shuffle_xor(value, lanes);
    return value;
  }

  /// This lane's share of Σ exp(score - lse).
  PLAIT_OUT_OF_LINE float sum_weights(int64_t b, int64_t head, int i, float query_lse) const {
    const AttendingSequence seq = sequence(b);
    const int member = thread_index() % kTeam;
    float sum = member == 0 ? expf(sink(seq, seq.first_query + i, head, 0) - query_lse) : 0;
    const Interval keys = seq.visible_keys({i, i + 1});
    for (int j = static_cast<int>(keys.begin) + member; j < keys.end; j += kTeam) {
      const float product =
          dot_of_rows(query_row(q, seq, head, i), dense_key_row(k, seq, head / group, j), 0, kVectorSize);
      sum += expf(score(seq, head, i, j, product) - query_lse);
    }
    return sum;
  }

  PLAIT_DEVICE void operator()() const {
    const auto each = static_cast<int>(blocks_each());
    const AttendingSequence seq = sequence(block_index() / each);
    const int64_t pair = int64_t{block_index() % each} * (kThreads / kTeam) + thread_index() / kTeam;
    const int64_t head = pair % heads;
    const auto i = static_cast<int>(pair / heads);
    const int member = thread_index() % kTeam;
    const float product = team_sum(dot_of_rows(query_row(dout, seq, head, i), query_row(result, seq, head, i),
                                               member * kVectorSize, kTeam * kVectorSize));
    const float query_lse = seq.has_query(i) ? lse(seq.index, head, seq.first_query + i) : 0.0F;
    const bool coarse = !rules.only_scales() && fabsf(query_lse) >= kLargeLse && fabsf(query_lse) < kInfinity;
    const float weights = team_sum(coarse ? sum_weights(seq.index, head, i, query_lse) : 0);
    if (member > 0 || !seq.has_query(i)) return;

    QueryTerms own{.lse = kInfinity, .draws = draws_of(seq, head, i)};
    if (query_lse != -kInfinity) {
      own.lse = query_lse;
      own.delta = (product - (dlse ? dlse(seq.index, head, seq.first_query + i) : 0.0F)) / gain;
    }
    // A remainder too large to be a rounding error means that the caller's lse covers other keys too, as in ring
    // attention.
    if (coarse && fabsf(logf(weights)) <= fabsf(query_lse) * std::numeric_limits<float>::epsilon())
      own.lse_remainder = logf(weights);
    terms_of(seq, head)[i] = own;
  }

  AttentionOperand result;
  View dlse;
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
        sum -= expf(sink_score - all[i].lse - all[i].lse_remainder) * all[i].delta;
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
    problem.terms = scratch<QueryTerms>(ScratchArea::third, (packed ? 1 : lse.shape[0]) * lse.shape[1] * lse.shape[2]);
    const QueryTermsKernel kernel{problem, args.call.out, gradients.dlse};
    launch(problem.sequences * kernel.blocks_each(), kernel);
  }
  suits_tensor_cores(problem) ? tiled_gradients(problem) : float_gradients(problem);
  if (gradients.dbias.size() > 0) sum_dbias(problem, gradients.dbias);
  if (gradients.dsinks) launch(problem.heads, SinkGradientKernel{problem, gradients.dsinks});
  if (problem.hstu) sum_relative_dbias(problem, *args.hstu);
}

}  // namespace plait::cuda
