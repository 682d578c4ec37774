#include <limits>

#include "plait/ops/checker.h"
#include "plait/ops/ops.h"

namespace plait::ops {
namespace {

/// Checks for indices from -1 to below `end`. A GPU is not waited for if they are trusted, as its kernels skip others.
void check_routes(const Argument& argument, int64_t end, bool trusted) {
  trusted && !in_host_memory(argument.view()) ? argument.indices() : argument.within({-1, end});
}

/// Returns the shape of the result.
Shape check_unpermute(const Checker& check, const MoeUnpermute& call) {
  check("rows", call.rows).given().floats().of_rank(2, "[R, H]");
  check_routes(check("row_of", call.row_of).given().of_rank(2, "[T, K]"), call.rows.shape[0], call.trusted);
  check("weights", call.weights).floats().of_shape(call.row_of);
  check("bias", call.bias).floats().of_shape({call.bias.shape[0], call.rows.width()});
  if (call.bias)
    check_routes(check("expert_ids", call.expert_ids).given().of_shape(call.row_of), call.bias.shape[0], call.trusted);
  return {call.row_of.shape[0], call.rows.width()};
}

void unpermute(const Checker& check, const MoeUnpermute& call) {
  const Shape shape = check_unpermute(check, call);
  check("skip1", call.skip1).floats().of_shape(shape);
  check("skip2", call.skip2).floats().of_shape(shape);
  check("out", call.out).given().floats().of_shape(shape).writable();
  check.launch(call.out.size() + call.row_of.size() * call.rows.width(),
               [&](const Backend& backend) { backend.moe_unpermute(call); });
}

void check_sinkhorn(const Checker& check, const Sinkhorn& call) {
  check("cost", call.cost).given().floats().of_rank(2, "[R, C]");
  check.that(call.tol >= 0 && call.tol < std::numeric_limits<float>::infinity(),
             "tol must be finite and at least 0, got ", call.tol);
  check.that(call.max_iters > 0, "max_iters must be at least 1, got ", call.max_iters);
}

/// Checks an output of indices, whose type must be able to hold `most`.
void check_counter(const Argument& argument, const TensorView& tensor, int64_t most) {
  argument.indices().writable().expect(tensor.dtype == DType::int64 || most <= std::numeric_limits<int32_t>::max(),
                                       "be int64, to count to ", most);
}

}  // namespace

void moe_permute(const MoePermute& call, Stream stream) {
  const Checker check("moe_permute", call.x, stream);
  check.needs(&Backend::has_quantized_operands, "quant", static_cast<bool>(call.scales));
  const TensorView& rows = call.rows;
  const int64_t experts = call.counts.shape[0];
  const int64_t width = call.x.width();
  check("x", call.x).given().floats().of_rank(2, "[T, H]");
  check("expert_ids", call.expert_ids)
      .given()
      .of_rank(2, "[T, K]")
      .of_shape({call.x.shape[0], call.expert_ids.width()});
  check_counter(check("counts", call.counts).given().of_rank(1, "[E]"), call.counts, call.expert_ids.size());
  check_counter(check("offered", call.offered).of_shape({experts}), call.offered, call.expert_ids.size());
  check_routes(check("expert_ids", call.expert_ids), experts, call.trusted);
  check("rows", rows)
      .given()
      .of_shape(rows.rank == 3 ? Shape{experts, rows.shape[1], width} : Shape{rows.shape[0], width})
      .writable();
  check_counter(check("row_of", call.row_of).given().of_shape(call.expert_ids), call.row_of,
                rows.shape[0] * (rows.rank == 3 ? rows.shape[1] : 1));
  MoePermute plan = call;
  if (call.scales) {
    check.that(!call.quant.scale && !call.quant.offset, "quantisation is either static or dynamic");
    check("rows", rows).of_type(DType::int8);
    check("scales", call.scales).of_type(DType::f32).of_shape(Shape(rows).with_width(1)).writable();
    plan.smooth = check("smooth", call.smooth).floats().broadcast({experts, width});
  } else {
    check.that(!call.smooth, "smooth needs dynamic quantisation");
    check.requantized(call.quant, rows);
    plan.quant = {check("quant", call.quant.scale, "'s scale").broadcast({1}),
                  check("quant", call.quant.offset, "'s offset").broadcast({1})};
  }
  check.launch(rows.size(), [&](const Backend& backend) { backend.moe_permute(plan); });
}

void moe_permute_backward(const TensorView& drows, const TensorView& row_of, const TensorView& dx, Stream stream) {
  unpermute(Checker("moe_permute_backward", drows, stream), {.rows = drows, .row_of = row_of, .out = dx});
}

void moe_unpermute(const MoeUnpermute& call, Stream stream) {
  unpermute(Checker("moe_unpermute", call.rows, stream), call);
}

void moe_unpermute_backward(const MoeUnpermute& call, const MoeUnpermuteGradients& gradients, Stream stream) {
  const Checker check("moe_unpermute_backward", call.rows, stream);
  check("dout", gradients.dout).given().floats().of_shape(check_unpermute(check, call));
  check.output("drows", gradients.drows, call.rows);
  check.output("dweights", gradients.dweights, call.row_of);
  check.output("dbias", gradients.dbias, call.bias);
  check.launch(call.rows.size() + gradients.dout.size(),
               [&](const Backend& backend) { backend.moe_unpermute_backward(call, gradients); });
}

void expert_ends(const TensorView& sorted_ids, const TensorView& ends, Stream stream) {
  const Checker check("expert_ends", sorted_ids, stream);
  check_counter(check("ends", ends).given().of_rank(1, "[E]"), ends, sorted_ids.size());
  check.list("sorted_ids", sorted_ids).given().of_rank(1, "[N]").within({0, ends.shape[0]}).ascending();
  check.launch(0, [&](const Backend& backend) { backend.expert_ends(sorted_ids, ends); });
}

bool sinkhorn(const Sinkhorn& call, Stream stream) {
  const Checker check("sinkhorn", call.cost, stream);
  check_sinkhorn(check, call);
  check("out", call.out).given().floats().of_shape(call.cost).writable();
  bool converged = true;
  if (call.cost.size() > 0) check.launch(0, [&](const Backend& backend) { converged = backend.sinkhorn(call); });
  return converged;
}

void sinkhorn_backward(const Sinkhorn& call, const TensorView& dout, const TensorView& dcost, Stream stream) {
  const Checker check("sinkhorn_backward", call.cost, stream);
  check_sinkhorn(check, call);
  check("dout", dout).given().floats().of_shape(call.cost);
  check("dcost", dcost).given().floats().of_shape(call.cost).writable();
  if (call.cost.size() > 0)
    check.launch(0, [&](const Backend& backend) { backend.sinkhorn_backward(call, dout, dcost); });
}

}  // namespace plait::ops
