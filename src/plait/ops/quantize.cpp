#include "plait/ops/checker.h"
#include "plait/ops/ops.h"

namespace plait::ops {

void quantize(const Quantize& call, Stream stream) {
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
