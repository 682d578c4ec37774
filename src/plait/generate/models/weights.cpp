#include "plait/generate/models/weights.h"

#include <algorithm>

#include "plait/core/check.h"
#include "plait/core/integers.h"
#include "plait/core/threads.h"

namespace plait {
namespace {

/// Matrices pass through host memory in slabs of about this size, so loading needs little beyond the weights.
constexpr int64_t kSlabBytes = 4 * kMiB;
constexpr int64_t kReadBytes = 256 * kKiB;

DType type_of(const StoredTensor& tensor) { return tensor.dtype.value_or(DType::f32); }

void read_in_parallel(const StoredTensor& tensor, int64_t offset, int64_t bytes, std::byte* destination) {
  const int64_t pieces = ceil_div(bytes, kReadBytes);
  parallel_for(pieces, [&](int64_t piece) {
    const Interval mine = share(bytes, pieces, piece);
    tensor.file->read(tensor.offset + offset + mine.begin, mine.size(), destination + mine.begin);
  });
}

}  // namespace

const StoredTensor& Weights::find(const std::string& name, const std::vector<int64_t>& shape) {
  require<CheckpointError>(has(name), "the checkpoint lacks the tensor ", prefix_, name);
  const auto& [stored_name, tensor] = *stored_.find(stored_.contains(prefix_ + name) ? prefix_ + name : name);
  require<CheckpointError>(tensor.dtype.has_value(), "tensor ", stored_name, " must be F32, BF16 or F16, got ",
                           tensor.type_name);
  require<CheckpointError>(tensor.shape == shape, "tensor ", stored_name, " has shape [", join(tensor.shape),
                           "], but config.json implies [", join(shape), "]");
  used_.insert(stored_name);
  return tensor;
}

void Weights::require_all_used(const std::string& start) const {
  for (const auto& [name, tensor] : stored_) {
    const bool expected = !(name.starts_with(start) || name.starts_with(prefix_ + start)) ||
                          !(name.ends_with(".weight") || name.ends_with(".bias"));
    require<CheckpointError>(expected || used_.contains(name), "the checkpoint holds the tensor ", name,
                             ", which has no place in the model that config.json describes");
  }
}

Weights::Stack Weights::find_matrices(std::span<const Part> parts, int64_t inputs) {
  Stack stack;
  for (const Part& part : parts) {
    stack.push_back(&find(part.name + ".weight", {part.outputs, inputs}));
    require<CheckpointError>(stack.back()->dtype == stack.front()->dtype, part.name, " is stored as ",
                             stack.back()->type_name, ", but ", parts[0].name, " as ", stack.front()->type_name);
  }
  return stack;
}

std::byte* Weights::place(int64_t bytes) {
  if (on_progress_) on_progress_(bytes_);
  std::byte* start = arena_ != nullptr ? arena_ + bytes_ : nullptr;
  bytes_ += round_up(bytes, kCacheLine);
  return start;
}

PackedMatrix Weights::place(PackedMatrix matrix) {
  matrix.data = place(backend_.packed_bytes(matrix));
  return matrix;
}

/// Rows [first, first + count) of matrices stacked one on another.
TensorView Weights::read_rows(const Stack& stack, int64_t first, int64_t count, Buffer& staging) const {
  const int64_t width = stack.front()->shape.back();
  const int64_t row_bytes = width * bit_width(type_of(*stack.front())) / 8;
  auto* rows = ensure_capacity<std::byte>(staging, count * row_bytes);
  int64_t top = 0;
  for (const StoredTensor* tensor : stack) {
    const int64_t height = tensor->bytes / row_bytes;
    const Interval wanted{std::max(first, top), std::min(first + count, top + height)};
    if (!wanted.empty()) {
      read_in_parallel(*tensor, (wanted.begin - top) * row_bytes, wanted.size() * row_bytes,
                       rows + (wanted.begin - first) * row_bytes);
    }
    top += height;
  }
  return TensorView::contiguous(rows, type_of(*stack.front()), {count, width});
}

PackedMatrix Weights::pack(const Stack& weights, const Stack& up, DType dtype) {
  PackedMatrix matrix{.dtype = dtype, .inputs = weights.front()->shape[1], .gated = !up.empty()};
  for (const StoredTensor* tensor : weights) matrix.outputs += tensor->shape[0];
  matrix = place(matrix);
  if (arena_ == nullptr) return matrix;
  const int64_t slab_rows = round_up(ceil_div(kSlabBytes, 4 * matrix.inputs), 2 * PackedMatrix::kPackAlignment);
  for (int64_t first = 0; first < matrix.outputs; first += slab_rows) {
    const int64_t count = std::min(slab_rows, matrix.outputs - first);
    backend_.pack({.matrix = matrix,
                   .first_output = first,
                   .weights = read_rows(weights, first, count, staging_),
                   .up = matrix.gated ? read_rows(up, first, count, up_staging_) : TensorView()});
  }
  return matrix;
}

/// The parts' vectors, end to end.
TensorView Weights::vectors(std::span<const Part> parts, const std::string& suffix) {
  int64_t size = 0;
  for (const Part& part : parts) size += part.outputs;
  const auto all = TensorView::contiguous(place(size * int64_t{sizeof(float)}), DType::f32, {1, size}, backend_.device);
  int64_t first = 0;
  for (const Part& part : parts) {
    const StoredTensor& tensor = find(part.name + suffix, {part.outputs});
    if (arena_ != nullptr) backend_.widen(read_rows({&tensor}, 0, 1, staging_), all.slice(1, first, part.outputs));
    first += part.outputs;
  }
  return all;
}

Linear Weights::linear(std::initializer_list<Part> parts, int64_t inputs, Bias bias) {
  const Stack stack = find_matrices(parts, inputs);
  stored_dtype_ = type_of(*stack.front());
  return {pack(stack, {}, dtype_.value_or(stored_dtype_)), bias == Bias::yes ? vectors(parts, ".bias") : TensorView()};
}

Linear Weights::transposed_linear(const Part& part, int64_t inputs) {
  const StoredTensor& tensor = find(part.name + ".weight", {inputs, part.outputs});
  stored_dtype_ = type_of(tensor);
  const PackedMatrix matrix =
      place({.dtype = dtype_.value_or(stored_dtype_), .outputs = part.outputs, .inputs = inputs});
  if (arena_ != nullptr) {
    backend_.pack({.matrix = matrix, .weights = read_rows({&tensor}, 0, inputs, staging_).transposed()});
  }
  return {matrix, vectors({&part, 1}, ".bias")};
}

Linear Weights::gated_linear(const Part& gate, const Part& up, int64_t inputs, Bias bias) {
  const std::array parts{gate, up};
  const Stack both = find_matrices(parts, inputs);
  Linear linear{.weights = pack({both[0]}, {both[1]}, dtype_.value_or(type_of(*both[0])))};
  if (bias == Bias::yes) {
    linear.bias = TensorView::contiguous(vectors(parts, ".bias").data, DType::f32, {2, gate.outputs}, backend_.device);
  }
  return linear;
}

PackedMatrix Weights::vocabulary_table(const Part& part, int64_t width) {
  const Stack stack = find_matrices({&part, 1}, width);
  return pack(stack, {}, dtype_ == DType::int4 ? DType::int8 : dtype_.value_or(type_of(*stack.front())));
}

PackedMatrix Weights::position_table(const Part& part, int64_t width) {
  const Stack stack = find_matrices({&part, 1}, width);
  return pack(stack, {}, dtype_ && is_float(*dtype_) ? *dtype_ : type_of(*stack.front()));
}

TensorView Weights::vector(const std::string& name, int64_t size) {
  const Part part{name, size};
  return vectors({&part, 1}, "");
}

TensorView Weights::constant(std::vector<float> values) {
  const int64_t bytes = std::ssize(values) * int64_t{sizeof(float)};
  const auto view = TensorView::contiguous(place(bytes), DType::f32, {1, std::ssize(values)}, backend_.device);
  if (arena_ != nullptr) backend_.copy(view.data, values.data(), bytes);
  return view;
}

}  // namespace plait
