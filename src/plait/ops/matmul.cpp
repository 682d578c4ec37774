#include <deque>

#include "plait/ops/grouped.h"
#include "plait/ops/ops.h"

namespace plait::ops {

void grouped_matmul(const GroupedMatmul& call, Stream stream) { grouped_matmul({&call, 1}, stream); }

void grouped_matmul(std::span<const GroupedMatmul> calls, Stream stream) {
  if (calls.empty()) return;
  const Checker check("grouped_matmul", calls.front().x.values, stream);
  std::deque<Grouping> groupings;
  std::vector<std::pair<GroupedLayer, Product>> plans;
  double work = 0;
  for (const GroupedMatmul& call : calls) {
    const Grouping& grouping = groupings.emplace_back(check, call.split, call.groups, call.x.values);
    const GroupedLayer layer(check, grouping, {"w", "bias"}, call.w, call.bias, call.x.values.width());
    const Quantized x = check.broadcast("x", call.x);
    check("x", x.values).expect<InvalidType>(x.values.dtype != DType::int4, "not be int4");
    const bool exact = layer.check_input(x);
    check("out", call.out).given().of_shape(grouping.out_shape(layer.outputs())).writable();
    if (call.out.dtype == DType::int32) {
      const bool plain =
          !x.scale && !call.w.scale && !call.quant.scale && !call.quant.offset && call.activation == Activation::none;
      check.that(exact && plain && (!call.bias || call.bias.dtype == DType::int32),
                 "an int32 result needs int8 x and w, with no scale, activation or float bias");
    } else {
      check.requantized(call.quant, call.out);
    }
    plans.emplace_back(layer, Product{.x = x,
                                      .activation = call.activation,
                                      .exact = exact,
                                      .quant = layer.broadcast(call.quant, layer.outputs()),
                                      .out = call.out});
    work += layer.work(x.values);
  }
  check.launch(work, [&](const Backend& backend) {
    std::vector<Product> products;
    for (const auto& [layer, whole] : plans) layer.start_multiplying(backend, products, whole);
    backend.products(products);
  });
}

void grouped_matmul_backward(const GroupedMatmul& call, const GroupedMatmulGradients& gradients, Stream stream) {
  const Checker check("grouped_matmul_backward", call.x.values, stream);
  const TensorView& x = call.x.values;
  const Grouping grouping(check, call.split, call.groups, x);
  const GroupedLayer layer(check, grouping, {"w", "bias"}, call.w, call.bias, x.width());
  check("x", x).floats();
  layer.check_input(x);
  layer.check_gradients("dw", gradients.dw, "dbias", gradients.dbias);
  check("dout", gradients.dout).given().floats().of_shape(grouping.out_shape(layer.outputs()));
  check.output("dx", gradients.dx, x);
  check.launch(2 * layer.work(x), [&](const Backend& backend) {
    if (call.activation == Activation::none)
      return layer.backward(backend, x, gradients.dout, gradients.dx, gradients.dw, gradients.dbias);
    const TemporaryTensor z(backend, x.dtype, gradients.dout);
    layer.multiply(backend, {.x = x, .out = z.view});
    backend.activation_backward({.activation = call.activation, .z = z.view, .dh = gradients.dout});
    layer.backward(backend, x, z.view, gradients.dx, gradients.dw, gradients.dbias);
  });
}

void grouped_bias_grad(const TensorView& dy, const Groups& groups, const TensorView& out, Stream stream) {
  const Checker check("grouped_bias_grad", dy, stream);
  const bool listed = groups.counts || groups.ends;
  check("dy", dy).given().floats().of_rank(listed ? 2 : 3, listed ? "[M, N]" : "[G, C, N] without counts or ends");
  const std::vector<Interval> parts = listed ? check.groups(groups, dy.shape[0]) : std::vector<Interval>();
  check("out", out).given().floats().of_shape({listed ? std::ssize(parts) : dy.shape[0], dy.width()}).writable();
  check.launch(dy.size(), [&](const Backend& backend) {
    listed ? backend.sum_groups(dy, parts, out) : sum_each_matrix(backend, dy, out);
  });
}

}  // namespace plait::ops
