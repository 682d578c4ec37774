#include <cmath>

#include "plait/ops/attention_plan.h"
#include "plait/ops/ops.h"

namespace plait::ops {
namespace {

/// HSTU is attention with other weights, so attention's plan checks all that the two share.
class HstuPlan {
 public:
  HstuPlan(const Checker& check, const HstuAttention& call, const TensorView& out)
      : check_(check),
        call_(call),
        causal_(call.causal.value_or(!call.mask)),
        as_attention_(as_attention(out)),
        plan_(check, as_attention_),
        args_(plan_.args()),
        sequences_(args_.sequences.begin(), args_.sequences.end()) {
    check.that(call.max_seq_len > 0, "max_seq_len must be above 0, got ", call.max_seq_len);
    hstu_.scale = call.scale.value_or(1 / static_cast<float>(call.max_seq_len));
    check.that(std::isfinite(hstu_.scale), "scale must be finite, got ", hstu_.scale);
    if (call.block_table) append_uncached();
    divide_sequences();
    check("mask", call.mask)
        .expect<InvalidType>(is_float(call.mask.dtype) || call.mask.dtype == DType::boolean,
                             "be floats or booleans, got ", call.mask.dtype);
    hstu_.mask = over_scores("mask", call.mask);
    args_.call.bias = over_scores("bias", call.bias);
    check("bias", call.bias).floats();
    check_relative_bias();
    args_.sequences = sequences_;
    args_.hstu = &hstu_;
  }

  const AttentionPlan& plan() const { return plan_; }
  const StridedAttentionArgs& args() const { return args_; }
  TensorView over_scores(std::string_view name, const TensorView& tensor) const {
    return plan_.over_scores(check_(name, tensor), tensor, longest_);
  }

 private:
  Attention as_attention(const TensorView& out) const {
    check_.that(std::isfinite(call_.alpha), "alpha must be finite, got ", call_.alpha);
    for (const auto& [name, tensor] : {std::pair("q", call_.q), std::pair("k", call_.k), std::pair("v", call_.v)})
      check_(name, tensor).given().floats();
    Attention attention{.q = call_.q,
                        .k = call_.k,
                        .v = call_.v,
                        .out = out,
                        .causal = causal_,
                        .scale = call_.alpha,
                        .bias_scaled = true,
                        .cu_seqlens_q = call_.cu_seqlens_q,
                        .cu_seqlens_k = call_.cu_seqlens_k};
    const int given = !!call_.k_pages + !!call_.v_pages + !!call_.block_table + !!call_.kv_lens;
    check_.that(given == 0 || given == 4, "k_pages, v_pages, block_table and kv_lens go together");
    return attention;
  }

  /// The pages become attention's k and v, and the call's own k and v become the tail that follows them.
  void append_uncached() {
    check_("k_pages", call_.k_pages)
        .of_type(call_.q.dtype)
        .expect(call_.k_pages.rank == 4 && call_.k_pages.shape[2] == args_.call.k.values.shape[2],
                "be [pages, page size, H, D] with the heads of k, got shape ", Shape(call_.k_pages));
    check_("v_pages", call_.v_pages).of_type(call_.q.dtype);
    const Attention cached{.q = call_.q,
                           .k = call_.k_pages,
                           .v = call_.v_pages,
                           .out = as_attention_.out,
                           .cu_seqlens_q = call_.cu_seqlens_q,
                           .kv_lens = call_.kv_lens,
                           .block_table = call_.block_table};
    const AttentionPlan paged(check_, cached);
    args_.k_tail = std::exchange(args_.call.k, paged.args().call.k);
    args_.v_tail = std::exchange(args_.call.v, paged.args().call.v);
    args_.call.block_table = call_.block_table;
    for (size_t b = 0; b < sequences_.size(); ++b) {
      StridedSequence& each = sequences_[b];
      each.tail = std::exchange(each.keys, paged.args().sequences[b].keys);
      each.visible.end += each.keys.size();
    }
  }

  void divide_sequences() {
    check_.that(call_.target_group_size >= 0, "target_group_size must be 0 or more, got ", call_.target_group_size);
    check_.that(causal_ || !(call_.num_context || call_.num_targets),
                "num_context and num_targets are for causal attention");
    const auto counts = [&](std::string_view name, const TensorView& vector) {
      return check_.list(name, vector)
          .of_rank(1, "[B]")
          .within({0, call_.max_seq_len + 1})
          .broadcast({std::ssize(sequences_)});
    };
    const TensorView contexts = counts("num_context", call_.num_context);
    const TensorView targets = counts("num_targets", call_.num_targets);
    hstu_.group_size = causal_ ? call_.target_group_size : 0;
    for (int64_t b = 0; StridedSequence& each : sequences_) {
      const int64_t length = each.keys.size() + each.tail.size();
      check_.that(each.queries.size() <= length || !(causal_ || call_.position_bias), "sequence ", b,
                  " has more queries than keys: ", each.queries.size(), " and ", length);
      each.first_position = length - each.queries.size();
      each.context = contexts ? index_of(contexts, b) : 0;
      each.history = length - (targets ? index_of(targets, b) : each.tail.size());
      check_.that(each.context <= each.history, "sequence ", b, " has ", length,
                  " tokens, fewer than its context and targets");
      longest_ = std::max(longest_, length);
      ++b;
    }
  }

  void check_relative_bias() {
    const TensorView& positions = call_.position_bias;
    check_("position_bias", positions).of_type(DType::f32).of_rank(1, "[2N - 1]").contiguous();
    check_("position_bias", positions)
        .expect(positions.size() % 2 == 1 && positions.size() >= 2 * longest_ - 1,
                "be [2N - 1], with N at least the longest sequence's ", longest_, ", got shape ", Shape(positions));
    const TensorView& buckets = call_.time_bias;
    check_("time_bias", buckets).of_type(DType::f32).of_rank(1, "[buckets]").contiguous();
    check_("time_bias", buckets)
        .expect(0 < buckets.size() && buckets.size() <= HstuAttention::kMaxTimeBuckets, "have from 1 to ",
                HstuAttention::kMaxTimeBuckets, " buckets, got ", buckets.size());
    check_.that(!buckets == !call_.q_times && !buckets == !call_.k_times, "time_bias, q_times and k_times go together");
    const auto tokens_of = [](const TensorView& x) {
      return x.rank == 3 ? Shape{x.shape[0]} : Shape{x.shape[0], x.shape[1]};
    };
    const Shape of_keys = call_.block_table ? Shape{std::ssize(sequences_), std::max(longest_, call_.k_times.width())}
                                            : tokens_of(call_.k);
    check_("q_times", call_.q_times).of_type(DType::int64).of_shape(tokens_of(call_.q));
    check_("k_times", call_.k_times).of_type(DType::int64).of_shape(of_keys);
    hstu_.position_bias = {positions.floats(), static_cast<size_t>(positions.size())};
    hstu_.time_bias = {buckets.floats(), static_cast<size_t>(buckets.size())};
    hstu_.q_times = plan_.batched(call_.q_times, call_.q_times.rank == 1);
    hstu_.k_times = plan_.batched(call_.k_times, call_.k_times.rank == 1);
  }

  const Checker& check_;
  const HstuAttention& call_;
  bool causal_;
  Attention as_attention_;
  AttentionPlan plan_;
  StridedAttentionArgs args_;
  std::vector<StridedSequence> sequences_;
  HstuWeights hstu_;
  int64_t longest_ = 0;
};

}  // namespace

void hstu_attention(const HstuAttention& call, Stream stream) {
  const Checker check("hstu_attention", call.q, stream);
  check("out", call.out).floats();
  const HstuPlan plan(check, call, call.out);
  if (call.out.size() == 0) return;
  check.launch(attention_work(plan.args()), [&](const Backend& backend) { backend.strided_attention(plan.args()); });
}

void hstu_attention_backward(const HstuAttention& call, const HstuGradients& gradients, Stream stream) {
  const Checker check("hstu_attention_backward", call.q, stream);
  check.that(!call.block_table, "pages are for the forward pass only");
  // The plan reads nothing from `out`, but takes its shape from it.
  TensorView out = gradients.dout;
  for (int64_t axis = out.rank - 1, dense = 1; axis >= 0; dense *= out.shape[axis--]) out.strides[axis] = dense;
  const HstuPlan plan(check, call, out);
  AttentionGradients batched =
      plan.plan().batched({.dout = gradients.dout, .dq = gradients.dq, .dk = gradients.dk, .dv = gradients.dv});
  check("dbias", gradients.dbias).of_type(DType::f32).of_shape(call.bias).writable();
  batched.dbias = plan.over_scores("dbias", gradients.dbias);
  check("dposition_bias", gradients.dposition_bias).of_type(DType::f32).of_shape(call.position_bias).contiguous();
  check("dtime_bias", gradients.dtime_bias).of_type(DType::f32).of_shape(call.time_bias).contiguous();

  HstuWeights hstu = *plan.args().hstu;
  hstu.dposition_bias = gradients.dposition_bias.floats();
  hstu.dtime_bias = gradients.dtime_bias.floats();
  StridedAttentionArgs args = plan.args();
  args.hstu = &hstu;
  check.launch(3 * attention_work(args), [&](const Backend& backend) {
    for (const TensorView& sums : {gradients.dbias, gradients.dposition_bias, gradients.dtime_bias})
      backend.fill(sums, 0);
    differentiate_attention(backend, args, batched);
  });
}

}  // namespace plait::ops
