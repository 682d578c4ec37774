#include "plait/ops/checker.h"
#include "plait/ops/ops.h"

namespace plait::ops {
namespace {

/// A table as kernels take it: broadcast against `x`'s rows, unless positions select its rows.
TensorView spread(const Argument& argument, const TensorView& table, const Rope& call, const TensorView& x) {
  return call.positions ? table : argument.broadcast(Shape(x).with_width(table.width()));
}

/// Checks the call, and returns it in the form that kernels take. `x` is any tensor with the shape and type of the
/// call's x.
Rope checked(const Checker& check, const Rope& call, const TensorView& x) {
  const TensorView& cos = call.cos;
  const int64_t channels = cos.width();
  const bool takes_chunks = call.mode == RopeMode::half;
  check.that(call.chunks == 0 || (takes_chunks && call.chunks > 0 && call.chunks % 2 == 0),
             "chunks must be even and positive, with no other mode, got ", call.chunks);
  const int64_t chunks = call.chunks > 0 ? call.chunks : call.mode == RopeMode::quarter ? 4 : 2;
  check("cos", cos)
      .given()
      .expect<InvalidType>(cos.dtype == x.dtype || cos.dtype == DType::f32, "be f32 or x's ", x.dtype, ", got ",
                           cos.dtype);
  check("cos", cos)
      .expect(channels <= x.width() && channels % chunks == 0, "have at most x's ", x.width(), " channels, in ", chunks,
              " equal chunks, got ", channels);
  check("sin", call.sin).given().of_type(cos.dtype).of_shape(cos);

  Rope plan = call;
  plan.chunks = call.mode == RopeMode::interleave ? channels : chunks;
  plan.cos = spread(check("cos", cos), cos, call, x);
  plan.sin = spread(check("sin", call.sin), call.sin, call, x);
  if (const TensorView& positions = call.positions) {
    check("cos", cos).of_rank(2, "[positions, R] when positions are given");
    Shape rows(x);
    rows.rank = std::max(rows.rank - 1, 0);
    plan.positions = check("positions", positions).within({0, cos.shape[0]}).broadcast(rows.rank > 0 ? rows : Shape{1});
  }
  return plan;
}

}  // namespace

void rope(const Rope& call, Stream stream) { rope({&call, 1}, stream); }

void rope(std::span<const Rope> calls, Stream stream) {
  if (calls.empty()) return;
  const Checker check("rope", calls.front().x, stream);
  std::vector<Rope> plans;
  int64_t elements = 0;
  for (const Rope& call : calls) {
    check("x", call.x).given().floats();
    check("out", call.out).given().of_type(call.x.dtype).of_shape(call.x).writable();
    plans.push_back(checked(check, call, call.x));
    elements += call.x.size();
  }
  check.launch(elements, [&](const Backend& backend) { std::ranges::for_each(plans, backend.rope); });
}

void rope_backward(const Rope& call, const RopeGradients& gradients, Stream stream) {
  const TensorView& dout = gradients.dout;
  const Checker check("rope_backward", dout, stream);
  check("dout", dout).given().floats();
  check("dx", gradients.dx).given().of_type(dout.dtype).of_shape(dout).writable();
  const Rope plan = checked(check, call, dout);
  RopeGradients broadcast = gradients;
  if (gradients.dcos || gradients.dsin) {
    check("x", call.x).given().floats().of_shape(dout);
    const auto table = [&](std::string_view name, const TensorView& gradient) {
      return spread(check(name, gradient).given().of_type(DType::f32).of_shape(call.cos).writable(), gradient, call,
                    dout);
    };
    broadcast.dcos = table("dcos", gradients.dcos);
    broadcast.dsin = table("dsin", gradients.dsin);
  }
  check.launch(dout.size(), [&](const Backend& backend) {
    backend.fill(gradients.dcos, 0);
    backend.fill(gradients.dsin, 0);
    backend.rope_backward(plan, broadcast);
  });
}

}  // namespace plait::ops
