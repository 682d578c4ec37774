#include "plait/ops/checker.h"

#include <cstdlib>
#include <numeric>

#include "plait/core/system.h"
#include "plait/core/threads.h"

namespace plait::ops {
namespace {

/// How many of the stream's threads are worth waking for work on so many elements.
int threads_for(const Stream& stream, double elements) {
  constexpr double kElementsPerThread = 32768;
  require(0 <= stream.threads && stream.threads <= kMaxThreads, "threads must be from 0 to ", kMaxThreads, ", got ",
          stream.threads);
  const double most = stream.threads > 0 ? stream.threads : default_threads();
  return static_cast<int>(std::clamp(elements / kElementsPerThread, 1.0, most));
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << '[' << join(shape.axes()) << ']'; }

Argument::Argument(const Checker& check, std::string_view name, const TensorView& tensor, std::string_view part)
    : check_(check), operation_(check.operation()), name_(name), part_(part), tensor_(tensor) {
  expect(tensor.rank <= TensorView::kMaxRank, "have at most ", TensorView::kMaxRank, " axes, got ", tensor.rank);
  const Shape shape(tensor);
  expect(std::ranges::all_of(shape.axes(), [](int64_t extent) { return extent >= 0; }), "have no negative extent, got ",
         shape);
}

const Argument& Argument::given() const {
  require(static_cast<bool>(tensor_), operation_, ": ", name_, part_, " is needed");
  return *this;
}

const Argument& Argument::floats() const {
  return expect<InvalidType>(is_float(tensor_.dtype), "be f32, bf16 or f16, got ", tensor_.dtype);
}

const Argument& Argument::indices() const {
  return expect<InvalidType>(tensor_.dtype == DType::int32 || tensor_.dtype == DType::int64, "be int32 or int64, got ",
                             tensor_.dtype);
}

const Argument& Argument::of_type(DType dtype) const {
  return expect<InvalidType>(tensor_.dtype == dtype, "be ", dtype, ", got ", tensor_.dtype);
}

const Argument& Argument::of_rank(int rank, std::string_view axes) const {
  return expect(tensor_.rank == rank, "be ", axes, ", got shape ", Shape(tensor_));
}

const Argument& Argument::of_shape(const Shape& shape) const {
  return expect(Shape(tensor_) == shape, "have shape ", shape, ", got ", Shape(tensor_));
}

const Argument& Argument::contiguous() const {
  int64_t dense = 1;
  for (int axis = tensor_.rank - 1; axis >= 0 && tensor_.size() > 0; dense *= tensor_.shape[axis--]) {
    expect(tensor_.shape[axis] == 1 || tensor_.strides[axis] == dense, "be contiguous");
  }
  return *this;
}

const Argument& Argument::writable() const {
  // An axis's stride must exceed the range that the axes with shorter strides cover.
  for (int axis = 0; tensor_.size() > 0 && axis < tensor_.rank; ++axis) {
    const int64_t stride = std::abs(tensor_.strides[axis]);
    int64_t covered = 0;
    for (int other = 0; other < tensor_.rank; ++other) {
      const int64_t other_stride = std::abs(tensor_.strides[other]);
      if (other != axis && other_stride <= stride) covered += (tensor_.shape[other] - 1) * other_stride;
    }
    expect(tensor_.shape[axis] == 1 || stride > covered, "not overlap itself, got a stride of ", stride, " on axis ",
           axis, " of shape ", Shape(tensor_));
  }
  return *this;
}

const Argument& Argument::within(Interval range) const {
  indices();
  const TensorView& values = check_.on_host(tensor_);
  const int last = std::max(tensor_.rank - 1, 0);
  Shape place(tensor_);
  place.extents = {};
  for (int64_t done = 0, size = tensor_.size(); done < size; done += tensor_.width()) {
    const int64_t row =
        std::inner_product(place.extents.begin(), place.extents.begin() + last, tensor_.strides.begin(), int64_t{0});
    for (int64_t i = 0; i < tensor_.width(); ++i) {
      const int64_t value = index_at(values, row + i * tensor_.strides[last]);
      if (value < range.begin || value >= range.end)
        expect(false, "be from ", range.begin, " to ", range.end - 1, ", got ", value, " at ", place.with_width(i));
    }
    for (int axis = last - 1; axis >= 0 && ++place.extents[axis] == tensor_.shape[axis]; --axis)
      place.extents[axis] = 0;
  }
  return *this;
}

const Argument& Argument::ascending() const {
  for (int64_t i = 1; i < tensor_.shape[0]; ++i) {
    const auto [before, value] = std::pair(index_of(tensor_, i - 1), index_of(tensor_, i));
    if (value < before) expect(false, "not decrease, got ", value, " after ", before, " at [", i, ']');
  }
  return *this;
}

TensorView Argument::broadcast(const Shape& shape) const {
  if (!tensor_) return {};
  TensorView view{.data = tensor_.data,
                  .dtype = tensor_.dtype,
                  .device = tensor_.device,
                  .rank = shape.rank,
                  .shape = shape.extents};
  for (int own = 0; own < tensor_.rank; ++own) {
    const int axis = own + shape.rank - tensor_.rank;
    if (tensor_.shape[own] == 1) continue;
    expect(axis >= 0 && tensor_.shape[own] == shape.extents[axis], "broadcast to ", shape, ", got shape ",
           Shape(tensor_));
    view.strides[axis] = tensor_.strides[own];
  }
  return view;
}

Argument Checker::operator()(std::string_view name, const TensorView& tensor, std::string_view part) const {
  const Argument argument(*this, name, tensor, part);
  if (!device_) {
    return argument.expect(in_host_memory(tensor), "be on the CPU, as ", operation_, " has no ",
                           device_kind(tensor.device), " kernel");
  }
  return argument.expect(tensor.device == *device_, "be on the ", device_kind(*device_), ", like the first argument");
}

Argument Checker::list(std::string_view name, const TensorView& tensor) const {
  if (in_host_memory(tensor)) return {*this, name, tensor};
  (*this)(name, tensor);
  return {*this, name, on_host(tensor)};
}

const TensorView& Checker::on_host(const TensorView& tensor) const {
  if (in_host_memory(tensor) || tensor.size() == 0) return tensor;
  const Interval bytes = footprint(tensor);
  HostCopy& copy = copies_.emplace_front(HostCopy{allocate_host(bytes.size()), tensor});
  copy.view.data = copy.memory.data() - bytes.begin;
  copy.view.device = host_backend().device;
  launch(0,
         [&](const Backend& gpu) { gpu.read_back(copy.memory.data(), tensor.address() + bytes.begin, bytes.size()); });
  return copy.view;
}

void Checker::needs(bool OpsKernels::* feature, std::string_view option, bool used) const {
  if (!used) return;
  const Backend& chosen = backend();
  that(chosen.*feature, option, " is not supported on a ", device_kind(chosen.device));
}

void Checker::quantized(std::string_view name, const Quantized& tensor) const {
  const TensorView& values = tensor.values;
  const bool is_quantized = values.dtype == DType::int8 || values.dtype == DType::int4;
  if (is_quantized) needs(&Backend::has_quantized_operands, std::string("a quantised ").append(name), true);
  const Argument argument = (*this)(name, values);
  if (!is_quantized) {
    argument.floats().expect<InvalidType>(!tensor.scale && !tensor.offset, "be int8 or int4 to have a scale, got ",
                                          values.dtype);
  }
  for (int axis = 0; values.dtype == DType::int4 && values.size() > 0 && axis < values.rank; ++axis) {
    const bool whole =
        axis + 1 < values.rank ? values.strides[axis] % 2 == 0 : values.strides[axis] == 1 && values.width() % 2 == 0;
    argument.expect(whole, "have rows of whole, neighbouring bytes, as int4; got shape ", Shape(values));
  }
  (*this)(name, tensor.scale, "'s scale").floats();
  const Argument offset = (*this)(name, tensor.offset, "'s offset");
  if (tensor.offset.dtype != DType::int8 && tensor.offset.dtype != DType::int32) offset.floats();
}

Quantized Checker::broadcast(std::string_view name, const Quantized& tensor) const {
  quantized(name, tensor);
  return {tensor.values, (*this)(name, tensor.scale, "'s scale").broadcast(tensor.values),
          (*this)(name, tensor.offset, "'s offset").broadcast(tensor.values)};
}

void Checker::requantized(const StaticQuant& quant, const TensorView& out) const {
  needs(&Backend::has_quantized_operands, "quant", quant.scale || quant.offset);
  if (quant.offset) (*this)("quant", quant.scale, "'s scale").given();
  (*this)("quant", quant.scale, "'s scale").floats();
  (*this)("quant", quant.offset, "'s offset").floats();
  quant.scale ? (*this)("out", out).of_type(DType::int8) : (*this)("out", out).floats();
}

std::vector<Interval> Checker::groups(const Groups& groups, int64_t total) const {
  that(static_cast<bool>(groups.counts) != static_cast<bool>(groups.ends), "give either counts or ends");
  const TensorView counts = list("counts", groups.counts).of_rank(1, "[G]").within({0, total + 1}).view();
  const TensorView ends = list("ends", groups.ends).of_rank(1, "[G]").within({0, total + 1}).ascending().view();
  std::vector<Interval> parts(counts.size() + ends.size());
  int64_t end = 0;
  for (int64_t group = 0; group < std::ssize(parts); ++group) {
    parts[group] = {end, ends ? index_of(ends, group) : end + index_of(counts, group)};
    end = parts[group].end;
  }
  that(end <= total, "counts must add up to at most ", total, ", got ", end);
  return parts;
}

void Checker::launch(double elements, FunctionRef<void(const Backend&)> body) const {
  const Backend& chosen = backend();
  const int threads = chosen.uses_host_threads ? threads_for(stream_, elements) : 0;
  chosen.run({threads, stream_.gpu, stream_.cuda.value_or(nullptr)}, [&] { body(chosen); });
}

void launch(Stream stream, double elements, FunctionRef<void(const HostBackend&)> body) {
  const HostBackend& backend = host_backend();
  backend.run({threads_for(stream, elements)}, [&] { body(backend); });
}

}  // namespace plait::ops
