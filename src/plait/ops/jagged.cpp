#include <tuple>

#include "plait/core/threads.h"
#include "plait/ops/checker.h"
#include "plait/ops/ops.h"

namespace plait::ops {
namespace {

int64_t element_bytes(const TensorView& tensor) { return bit_width(tensor.dtype) / 8; }
int64_t row_bytes(const TensorView& tensor) { return (tensor.rank == 2 ? tensor.width() : 1) * element_bytes(tensor); }

/// Moving 8 bytes counts as the work on one element.
double work_of_moving(const TensorView& tensor) {
  return static_cast<double>(tensor.size() * element_bytes(tensor)) / 8;
}

/// Checks the call, and returns it with its offsets and padding on the host.
Jagged checked(const Checker& check, const Jagged& call) {
  const TensorView& values = call.values;
  const int64_t levels = std::ssize(call.offsets);
  check.that(1 <= levels && call.offsets.size() <= Jagged::kMaxLevels, "offsets must have from 1 to ",
             Jagged::kMaxLevels, " levels, got ", levels);
  check("values", values)
      .given()
      .expect(values.rank <= 2, "be [total] or [total, D], got shape ", Shape(values))
      .contiguous();
  check("values", values).expect<InvalidType>(values.dtype != DType::int4, "not be int4");
  const int64_t width = values.rank == 2 ? values.width() : 1;
  check("dense", call.dense)
      .given()
      .of_type(values.dtype)
      .of_rank(levels + values.rank, "[B, an extent for each level of offsets], and D if the values have it")
      .contiguous();
  check("dense", call.dense)
      .expect(values.rank == 1 || call.dense.width() == width, "have ", width, " channels, got ", call.dense.width());
  Jagged plan = call;
  plan.padding = check.list("padding", call.padding).of_type(values.dtype).of_shape({1}).view();
  int64_t parts = call.dense.shape[0];
  for (int64_t level = 0; level < levels; ++level) {
    const Argument argument = check.list("offsets", call.offsets[level]);
    const TensorView& offsets = plan.offsets[level] = argument.given().indices().of_shape({parts + 1}).view();
    argument.expect(index_of(offsets, 0) == 0, "start with 0, got ", index_of(offsets, 0)).ascending();
    parts = index_of(offsets, parts);
  }
  check.that(parts <= values.shape[0], "the offsets end at ", parts, ", beyond the ", values.shape[0],
             " rows of the values");
  return plan;
}

/// Where each feature's values start. The result is empty if a length is negative or beyond `most`.
template <class Integer>
std::vector<int64_t> feature_starts(const TensorView& lengths, uint64_t most, Stream stream) {
  std::vector<int64_t> starts(lengths.shape[0] + 1);
  launch(stream, work_of_moving(lengths), [&](const Backend&) {
    parallel_for(lengths.shape[0], [&](int64_t feature) {
      const std::span row(reinterpret_cast<const Integer*>(lengths.address(feature)), lengths.shape[1]);
      uint64_t sum = 0;
      uint64_t bits = 0;
#pragma omp simd reduction(+ : sum) reduction(| : bits)
      for (size_t b = 0; b < row.size(); ++b) {
        sum += static_cast<int64_t>(row[b]);
        bits |= static_cast<int64_t>(row[b]);
      }
      starts[feature + 1] = bits / 2 <= most && sum <= most ? static_cast<int64_t>(sum) : -1;
    });
  });
  for (size_t feature = 1; feature < starts.size(); ++feature) {
    if (starts[feature] < 0) return {};
    starts[feature] += starts[feature - 1];
  }
  return starts;
}

}  // namespace

void asynchronous_complete_cumsum(const TensorView& x, const TensorView& out, Stream stream) {
  const Checker check("asynchronous_complete_cumsum", x, stream);
  check("x", x).given().indices().expect(x.rank <= 2, "be [N] or [B, N], got shape ", Shape(x));
  check("out", out).given().of_type(x.dtype).of_shape(Shape(x).with_width(x.width() + 1)).contiguous();
  const auto as_rows = [](const TensorView& tensor) { return tensor.rank == 1 ? tensor.with_axis(0) : tensor; };
  bool fits = false;
  check.launch(0, [&](const Backend& backend) { fits = backend.running_sums(as_rows(x), as_rows(out)); });
  check.that(fits, "the sum does not fit in ", x.dtype);
}

void jagged_to_padded_dense(const Jagged& call, Stream stream) {
  const Checker check("jagged_to_padded_dense", call.values, stream);
  const Jagged plan = checked(check, call);
  check.launch(work_of_moving(call.dense), [&](const Backend& backend) { backend.jagged_to_dense(plan); });
}

void dense_to_jagged(const Jagged& call, Stream stream) {
  const Checker check("dense_to_jagged", call.dense, stream);
  const Jagged plan = checked(check, call);
  check.launch(work_of_moving(call.values), [&](const Backend& backend) { backend.dense_to_jagged(plan); });
}

// NOLINTNEXTLINE(readability-identifier-naming): FBGEMM's name.
void permute_2D_sparse_data(const PermuteSparse& call, Stream stream) {
  const Checker check("permute_2D_sparse_data", call.values, stream);
  const TensorView& lengths = call.lengths;
  check("lengths", lengths).given().indices().of_rank(2, "[T, B]").contiguous();
  const TensorView permute =
      check.list("permute", call.permute).given().of_rank(1, "[P]").within({0, lengths.shape[0]}).view();
  check("values", call.values).given().of_rank(1, "flat");
  const int64_t total = call.values.size();
  const std::vector<int64_t> starts =
      (lengths.dtype == DType::int32 ? feature_starts<int32_t> : feature_starts<int64_t>)(check.on_host(lengths), total,
                                                                                          stream);
  check.that(!starts.empty() && starts.back() <= total, "lengths must be 0 or more, and add up to at most the ", total,
             " values");
  const int64_t features = permute.size();
  std::vector<int64_t> out_starts(features + 1);
  for (int64_t i = 0; i < features; ++i) {
    out_starts[i + 1] = out_starts[i] + starts[index_of(permute, i) + 1] - starts[index_of(permute, i)];
  }
  check("out_lengths", call.out_lengths)
      .given()
      .of_type(lengths.dtype)
      .of_shape({features, lengths.shape[1]})
      .contiguous();
  check.that(call.out_values.size() == out_starts.back(), "the permuted lengths add up to ", out_starts.back(),
             ", not ", call.out_values.size());
  const std::array parts{std::tuple("values", call.values, call.out_values),
                         std::tuple("weights", call.weights, call.out_weights)};
  for (const auto& [name, in, out] : parts) {
    if (!in) continue;
    check(name, in).contiguous().expect(in.rank <= 2 && in.shape[0] == total && in.dtype != DType::int4,
                                        "have a row for each of the ", total, " values, got shape ", Shape(in));
    Shape shape(in);
    shape.extents[0] = out_starts.back();
    check(name, out, "' output").given().of_type(in.dtype).of_shape(shape).contiguous();
  }

  std::vector<ByteCopy> copies;
  copies.reserve(3 * features);
  const auto copy_rows = [&](const TensorView& in, Interval rows, const TensorView& out, int64_t first) {
    const int64_t bytes = row_bytes(in);
    if (in) copies.push_back({out.address() + first * bytes, in.address() + rows.begin * bytes, rows.size() * bytes});
  };
  for (int64_t i = 0; i < features; ++i) {
    const int64_t feature = index_of(permute, i);
    copy_rows(lengths, {feature, feature + 1}, call.out_lengths, i);
    for (const auto& [name, in, out] : parts) copy_rows(in, {starts[feature], starts[feature + 1]}, out, out_starts[i]);
  }
  check.launch(work_of_moving(call.out_values) + work_of_moving(call.out_lengths),
               [&](const Backend& backend) { backend.copy_many(copies); });
}

}  // namespace plait::ops
