#include "plait/ops/attention_plan.h"
#include "plait/ops/ops.h"

namespace plait::ops {
namespace {

void attend(const Checker& check, const Attention& call) {
  const AttentionPlan plan(check, call);
  if (call.out.size() + call.lse.size() == 0) return;
  check.launch(attention_work(plan.args()), [&](const Backend& backend) { backend.strided_attention(plan.args()); });
}

/// Zeroes the places of one sequence that are not live.
void clear_padding(const Backend& backend, const TensorView& sequence, Interval places, Interval live) {
  for (const Interval padding : {Interval{places.begin, live.begin}, Interval{live.end, places.end}}) {
    if (!padding.empty()) backend.fill(sequence.slice(0, padding.begin, padding.size()), 0);
  }
}

}  // namespace

double attention_work(const StridedAttentionArgs& args) {
  const Attention& call = args.call;
  double pairs = 0;
  for (const auto& each : args.sequences) {
    pairs +=
        (8.0 + each.query_places.size()) * (32.0 + call.k_prefix.values.shape[1] + each.keys.size() + each.tail.size());
  }
  return pairs * call.q.values.shape[2] * (call.k.values.width() + call.v.values.width()) / 16;
}

void differentiate_attention(const Backend& backend, const StridedAttentionArgs& args,
                             const AttentionGradients& gradients) {
  const bool has_heads = gradients.dq.shape[2] > 0;
  // A launch for each sequence's padding would be slow, so such a device's kernels write it themselves.
  const bool clears = !has_heads || !backend.has_launch_latency;
  for (int64_t b = 0; clears && b < std::ssize(args.sequences); ++b) {
    const StridedSequence& each = args.sequences[b];
    const Interval keys = has_heads ? each.keys : Interval{each.keys.begin, each.keys.begin};
    clear_padding(backend, gradients.dq[b], each.query_places, each.queries);
    clear_padding(backend, gradients.dk[b], each.key_places, keys);
    clear_padding(backend, gradients.dv[b], each.key_places, keys);
  }
  if (has_heads) backend.strided_attention_backward(args, gradients);
}

void attention(const Attention& call, Stream stream) { attend(Checker("attention", call.q.values, stream), call); }

void paged_attention(const Attention& call, Stream stream) {
  const Checker check("paged_attention", call.q.values, stream);
  check("block_table", call.block_table).given();
  attend(check, call);
}

void attention_backward(const Attention& call, const AttentionGradients& gradients, Stream stream) {
  const Checker check("attention_backward", call.q.values, stream);
  const AttentionPlan plan(check, call);
  check.that(!call.block_table && !call.k_prefix.values && !call.p_scale,
             "block_table, k_prefix and p_scale are for the forward pass only");
  check("lse", call.lse).given();
  check("out", call.out).floats();
  AttentionGradients batched = plan.batched(gradients);
  batched.dbias = plan.over_scores(check("dbias", gradients.dbias).of_type(DType::f32).of_shape(call.bias).writable(),
                                   gradients.dbias);
  if (gradients.dsinks) check("sinks", call.sinks).given();
  check("dsinks", gradients.dsinks).of_type(DType::f32).of_shape(call.sinks).writable();
  batched.dsinks = gradients.dsinks;
  check.launch(3 * attention_work(plan.args()), [&](const Backend& backend) {
    backend.fill(gradients.dbias, 0);
    differentiate_attention(backend, plan.args(), batched);
  });
}

void merge_attention(const MergeAttention& call, Stream stream) {
  const Checker check("merge_attention", call.outs, stream);
  const TensorView& outs = call.outs;
  const bool packed = outs.rank == 4;
  check("outs", outs).given().floats().of_rank(packed ? 4 : 5, "[N, B, S, H, D] or [N, T, H, D]");
  check("outs", outs)
      .expect(outs.width() <= Attention::kMaxHeadDim, "have at most ", Attention::kMaxHeadDim, " channels, got ",
              outs.width());
  const auto [parts, first, second, third, fourth, unused] = outs.shape;
  check("lses", call.lses)
      .given()
      .floats()
      .of_shape(packed ? Shape{parts, second, first} : Shape{parts, first, third, second});
  check("out", call.out).given().floats().of_shape(outs[0]).writable();
  check("lse", call.lse).of_type(DType::f32).of_shape(call.lses[0]).writable();
  const MergeAttention batched =
      packed ? MergeAttention{outs.with_axis(1), call.lses.with_axis(1), call.out.with_axis(0), call.lse.with_axis(0)}
             : call;
  check.launch(outs.size(), [&](const Backend& backend) { backend.merge_attention(batched); });
}

}  // namespace plait::ops
