#include "plait/backend/interface/device_collectives.h"
#include "plait/core/threads.h"
#include "plait/ops/checker.h"
#include "plait/ops/ops.h"

namespace plait::ops {
namespace {

void quantize_mx(const Quantize& call, Stream stream) {
  const Checker check("quantize", call.x, stream);
  const auto& [values, scale, offset] = call.out;
  check("x", call.x).given().floats().of_rank(2, "[rows, width] for MXFP8");
  check("out", values).of_shape(call.x).contiguous();
  check("scale", scale)
      .given()
      .of_type(DType::e8m0)
      .of_shape({call.x.shape[0], mx_scales(call.x.width())})
      .contiguous();
  check.that(call.choose_scale && !offset, "MXFP8 chooses its scales, and has no offset");
  if (!in_host_memory(call.x)) {
    return check.launch(0, [&](const Backend&) {
      device_collectives().quantize_rows({.x = call.x, .out = call.out.values, .scales = call.out.scale});
    });
  }
  launch(stream, call.x.size(), [&](const HostBackend& backend) {
    parallel_for(call.x.shape[0], [&](int64_t row) {
      backend.quantize_token({.x = call.x[row], .out = call.out.values[row], .scales = call.out.scale.address(row)});
    });
  });
}

}  // namespace

void quantize(const Quantize& call, Stream stream) {
  if (call.out.values.dtype == DType::e4m3 || call.out.values.dtype == DType::e5m2) return quantize_mx(call, stream);
  const Checker check("quantize");
  const TensorView& x = call.x;
  check("x", x).given().floats();
  check("scale", call.out.scale).given();
  check.quantized("out", call.out);
  check("out", call.out.values).given().of_shape(x).writable();
  if (call.choose_scale)
    check("scale", call.out.scale)
        .of_type(DType::f32)
        .writable()
        .expect(!call.out.offset, "be given, to go with an offset");

  const auto with_all_axes = [&](std::string_view name, TensorView shared) {
    const Argument argument = check(name, shared);
    while (shared && shared.rank < x.rank) shared = shared.with_axis(0);
    for (int axis = 0; axis < shared.rank; ++axis) {
      const int64_t extent = shared.shape[axis];
      argument.expect(shared.rank == x.rank && (extent > 0 ? x.shape[axis] % extent == 0 : x.shape[axis] == 0),
                      "have extents that divide x's ", Shape(x), ", got ", Shape(shared));
    }
    return shared;
  };
  const Quantize plan{
      x,
      {call.out.values, with_all_axes("scale", call.out.scale), with_all_axes("offset", call.out.offset)},
      call.choose_scale};
  launch(stream, x.size(), [&](const Backend& backend) { backend.quantize(plan); });
}

}  // namespace plait::ops
