#include "plait/ops/grouped.h"
#include "plait/ops/ops.h"

namespace plait::ops {
namespace {

/// A checked call of `ffn`.
struct FfnPlan {
  FfnPlan(const Checker& check, const Ffn& call)
      : grouping(check, call.groups.counts || call.groups.ends ? Split::m : Split::none, call.groups, call.x.values),
        x(check.broadcast("x", call.x)),
        first(check, grouping, {"w1", "b1"}, call.w1, call.b1, x.values.width()),
        hidden(call.gate == Gate::none ? first.outputs() : first.outputs() / 2),
        second(check, grouping, {"w2", "b2"}, call.w2, call.b2, hidden) {
    const int64_t rows = x.values.shape[0];
    if (!call.groups.trusted)
      check.that(grouping.end() == rows, "the groups must cover all ", rows, " rows, got ", grouping.end());
    const int64_t multiple = call.gate == Gate::none ? 1 : call.w1.values.dtype == DType::int4 ? 4 : 2;
    check.that(first.outputs() % multiple == 0, "a gated w1 must have a multiple of ", multiple, " columns, got ",
               first.outputs());
  }

  double work() const { return 1.5 * first.work(x.values); }

  Grouping grouping;
  Quantized x;
  GroupedLayer first;
  int64_t hidden;
  GroupedLayer second;
};

}  // namespace

void ffn(const Ffn& call, Stream stream) {
  const Checker check("ffn", call.x.values, stream);
  const FfnPlan plan(check, call);
  check("out", call.out).given().floats().of_shape(plan.grouping.out_shape(plan.second.outputs())).writable();
  const DType hidden_dtype = call.quant.scale                ? DType::int8
                             : is_float(call.x.values.dtype) ? call.x.values.dtype
                                                             : call.out.dtype;
  check.requantized(call.quant, {.dtype = hidden_dtype});
  const StaticQuant quant = plan.first.broadcast(call.quant, plan.hidden);
  const bool first_exact = plan.first.check_input(plan.x);
  const bool second_exact = plan.second.check_input(TensorView{.dtype = hidden_dtype});
  check.launch(plan.work(), [&](const Backend& backend) {
    const TemporaryTensor h(backend, hidden_dtype, plan.grouping.out_shape(plan.hidden));
    plan.first.multiply(
        backend, {.x = plan.x, .activation = call.activation, .exact = first_exact, .quant = quant, .out = h.view},
        call.gate);
    plan.second.multiply(backend, {.x = h.view, .exact = second_exact, .out = call.out});
  });
}

void ffn_backward(const Ffn& call, const FfnGradients& gradients, Stream stream) {
  const Checker check("ffn_backward", call.x.values, stream);
  const FfnPlan plan(check, call);
  const TensorView& x = call.x.values;
  check("x", x).floats();
  check.that(!call.quant.scale, "quant is for the forward pass only");
  plan.first.check_input(x);
  plan.second.check_input(x);
  plan.first.check_gradients("dw1", gradients.dw1, "db1", gradients.db1);
  plan.second.check_gradients("dw2", gradients.dw2, "db2", gradients.db2);
  check("dout", gradients.dout).given().floats().of_shape(plan.grouping.out_shape(plan.second.outputs()));
  check.output("dx", gradients.dx, x);
  check.launch(3 * plan.work(), [&](const Backend& backend) {
    // z is recomputed, so that the forward pass need not save anything.
    const TemporaryTensor z(backend, x.dtype, plan.grouping.out_shape(plan.first.outputs()));
    const TemporaryTensor h(backend, x.dtype, plan.grouping.out_shape(plan.hidden));
    plan.first.multiply(backend, {.x = x, .out = z.view});
    plan.second.backward(backend, {}, gradients.dout, h.view, {}, {});
    const auto half = [&](bool second) { return z.view.slice(1, second ? plan.hidden : 0, plan.hidden); };
    backend.activation_backward({.activation = call.activation,
                                 .z = half(call.gate == Gate::second),
                                 .up = call.gate == Gate::none ? TensorView{} : half(call.gate == Gate::first),
                                 .dh = h.view,
                                 .h = h.view});
    plan.second.backward(backend, h.view, gradients.dout, {}, gradients.dw2, gradients.db2);
    plan.first.backward(backend, x, z.view, gradients.dx, gradients.dw1, gradients.db1);
  });
}

}  // namespace plait::ops
