#include "plait/generate/models/weights.h"

#include <algorithm>
#include <utility>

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

bool hold_the_same(const StoredTensor& a, const StoredTensor& b) {
  if (&a == &b) return true;
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int64_t done = 0; done < a.bytes; done += kReadBytes) {
    const int64_t bytes = std::min(kReadBytes, a.bytes - done);
    if (a.file->read(a.offset + done, bytes) != b.file->read(b.offset + done, bytes)) return false;
  }
  return true;
}

}  // namespace

/// As [count, inputs].
TensorView Weights::Joined::read(int64_t first_output, int64_t count, Buffer& staging) const {
  const DType dtype = type_of(*tensors.front());
  const int64_t size = bit_width(dtype) / 8;
  auto* memory = ensure_capacity<std::byte>(staging, count * inputs() * size);
  int64_t top = 0;
  for (const StoredTensor* tensor : tensors) {
    const Interval wanted{std::max(first_output, top), std::min(first_output + count, top + outputs(*tensor))};
    const int64_t from = wanted.begin - std::exchange(top, top + outputs(*tensor));
    const int64_t to = wanted.begin - first_output;
    if (wanted.empty()) continue;
    if (transposed) {
      parallel_for(inputs(), [&](int64_t input) {
        tensor->file->read(tensor->offset + (input * outputs(*tensor) + from) * size, wanted.size() * size,
                           memory + (input * count + to) * size);
      });
    } else {
      read_in_parallel(*tensor, from * inputs() * size, wanted.size() * inputs() * size, memory + to * inputs() * size);
    }
  }
  return transposed ? TensorView::contiguous(memory, dtype, {inputs(), count}).transposed()
                    : TensorView::contiguous(memory, dtype, {count, inputs()});
}

const StoredTensor& Weights::find(const std::string& name, const std::vector<int64_t>& shape) {
  require<CheckpointError>(has(name), "the checkpoint lacks the tensor ", prefix_, name);
  const auto& [stored_name, tensor] = *stored_.find(stored_.contains(prefix_ + name) ? prefix_ + name : name);
  require<CheckpointError>(tensor.dtype.has_value(), "tensor ", stored_name, " must be F32, BF16 or F16, got ",
                           tensor.type_name);
  const bool is_one_row = shape.size() == 1 && tensor.shape == std::vector<int64_t>{1, shape[0]};
  require<CheckpointError>(tensor.shape == shape || is_one_row, "tensor ", stored_name, " has shape [",
                           join(tensor.shape), "], but config.json implies [", join(shape), "]");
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

Weights::Joined Weights::find_layers(std::span<const Part> parts, int64_t inputs) {
  std::vector<const StoredTensor*> tensors;
  for (const Part& part : parts) {
    tensors.push_back(&find(part.name + ".weight",
                            transposed_ ? std::vector{inputs, part.outputs} : std::vector{part.outputs, inputs}));
    require<CheckpointError>(tensors.back()->dtype == tensors.front()->dtype, part.name, " is stored as ",
                             tensors.back()->type_name, ", but ", parts[0].name, " as ", tensors.front()->type_name);
  }
  return {tensors, transposed_};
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

PackedMatrix Weights::pack(const Joined& weights, const Joined& up, DType dtype) {
  PackedMatrix matrix{.dtype = dtype, .inputs = weights.inputs(), .gated = !up.tensors.empty()};
  for (const StoredTensor* tensor : weights.tensors) matrix.outputs += weights.outputs(*tensor);
  matrix = place(matrix);
  if (arena_ == nullptr) return matrix;
  // A transposed slab takes a read for each input, so it should be wide.
  const int64_t slab_bytes = weights.transposed ? 4 * kSlabBytes : kSlabBytes;
  const int64_t slab_rows = round_up(ceil_div(slab_bytes, 4 * matrix.inputs), 2 * PackedMatrix::kPackAlignment);
  for (int64_t first = 0; first < matrix.outputs; first += slab_rows) {
    const int64_t count = std::min(slab_rows, matrix.outputs - first);
    backend_.pack({.matrix = matrix,
                   .first_output = first,
                   .weights = weights.read(first, count, staging_),
                   .up = matrix.gated ? up.read(first, count, up_staging_) : TensorView()});
  }
  return matrix;
}

/// `out` is one row.
void Weights::widen(const StoredTensor& tensor, const TensorView& out) {
  auto* memory = ensure_capacity<std::byte>(staging_, tensor.bytes);
  tensor.file->read(tensor.offset, tensor.bytes, memory);
  backend_.widen(TensorView::contiguous(memory, type_of(tensor), {1, out.shape[1]}), out);
}

/// The parts' vectors, end to end.
TensorView Weights::vectors(std::span<const Part> parts, const std::string& suffix) {
  int64_t size = 0;
  for (const Part& part : parts) size += part.outputs;
  const auto all = TensorView::contiguous(place(size * int64_t{sizeof(float)}), DType::f32, {1, size}, backend_.device);
  int64_t first = 0;
  for (const Part& part : parts) {
    const StoredTensor& tensor = find(part.name + suffix, {part.outputs});
    if (arena_ != nullptr) widen(tensor, all.slice(1, first, part.outputs));
    first += part.outputs;
  }
  return all;
}

Linear Weights::linear(std::initializer_list<Part> parts, int64_t inputs, Bias bias) {
  const Joined joined = find_layers(parts, inputs);
  const DType stored = type_of(*joined.tensors.front());
  if (!stored_dtype_) stored_dtype_ = stored;
  return {pack(joined, {}, dtype_.value_or(stored)), bias == Bias::yes ? vectors(parts, ".bias") : TensorView()};
}

Linear Weights::gated_linear(const Part& gate, const Part& up, int64_t inputs, Bias bias) {
  const std::array parts{gate, up};
  const auto [both, transposed] = find_layers(parts, inputs);
  Linear linear{.weights = pack({{both[0]}, transposed}, {{both[1]}, transposed}, dtype_.value_or(type_of(*both[0])))};
  if (bias == Bias::yes) {
    linear.bias = TensorView::contiguous(vectors(parts, ".bias").data, DType::f32, {2, gate.outputs}, backend_.device);
  }
  return linear;
}

Linear Weights::experts(int64_t count, FunctionRef<Linear(int64_t)> load) {
  const Linear first = load(0);
  for (int64_t index = 1; index < count; ++index) {
    const DType dtype = load(index).weights.dtype;
    require<CheckpointError>(dtype == first.weights.dtype, "the experts of a layer must be stored as one type, got ",
                             first.weights.dtype, " and ", dtype);
  }
  return first;
}

Linear Weights::stacked_experts(const std::string& name, int64_t count, int64_t outputs, int64_t inputs, bool gated) {
  const int64_t each = gated ? 2 : 1;
  const StoredTensor& stack = find(name, {count, each * outputs, inputs});
  const auto matrix = [&](int64_t index) {
    StoredTensor part = stack;
    part.shape = {outputs, inputs};
    part.bytes = stack.bytes / (count * each);
    part.offset += index * part.bytes;
    return part;
  };
  return experts(count, [&](int64_t index) {
    const StoredTensor first = matrix(each * index);
    const StoredTensor second = matrix(each * index + each - 1);
    return Linear{pack({{&first}}, gated ? Joined{{&second}} : Joined{}, dtype_.value_or(type_of(stack)))};
  });
}

DType Weights::vocabulary_dtype(const StoredTensor& tensor) const {
  return dtype_ == DType::int4 ? DType::int8 : dtype_.value_or(type_of(tensor));
}

PackedMatrix Weights::vocabulary_table(std::span<const std::string> names, int64_t tokens, int64_t width) {
  const auto stored = std::ranges::find_if(names, [&](const std::string& name) { return has(name); });
  const StoredTensor& tensor = find(stored == names.end() ? names.front() : *stored, {tokens, width});
  for (const auto& [earlier, matrix] : vocabulary_tables_) {
    if (hold_the_same(*earlier, tensor)) return matrix;
  }
  return vocabulary_tables_.emplace_back(&tensor, pack({{&tensor}}, {}, vocabulary_dtype(tensor))).second;
}

PackedMatrix Weights::untied_head(const Part& part, int64_t width) {
  const Joined head = find_layers({&part, 1}, width);
  return pack(head, {}, vocabulary_dtype(*head.tensors.front()));
}

PackedMatrix Weights::small_table(const Part& part, int64_t width) {
  const StoredTensor& tensor = find(part.name + ".weight", {part.outputs, width});
  return pack({{&tensor}}, {}, dtype_ && is_float(*dtype_) ? *dtype_ : type_of(tensor));
}

PackedMatrix Weights::computed_table(int64_t rows, int64_t width, FunctionRef<float(int64_t, int64_t)> entry) {
  const PackedMatrix matrix = place({.dtype = DType::f32, .outputs = rows, .inputs = width});
  if (arena_ == nullptr) return matrix;
  const auto table = TensorView::contiguous(ensure_capacity<float>(staging_, rows * width), DType::f32, {rows, width});
  parallel_for(rows, [&](int64_t row) {
    for (int64_t column = 0; column < width; ++column) *table.floats(row, column) = entry(row, column);
  });
  backend_.pack({.matrix = matrix, .weights = table});
  return matrix;
}

TensorView Weights::vector(const std::string& name, int64_t size) {
  const Part part{name, size};
  return vectors({&part, 1}, "");
}

TensorView Weights::constant(std::vector<float> values, int64_t rows) {
  const int64_t bytes = std::ssize(values) * int64_t{sizeof(float)};
  const auto view =
      TensorView::contiguous(place(bytes), DType::f32, {rows, std::ssize(values) / rows}, backend_.device);
  if (arena_ != nullptr) backend_.copy(view.data, values.data(), bytes);
  return view;
}

std::vector<float> Weights::host_matrix(const std::string& name, int64_t rows, int64_t width) {
  const StoredTensor& tensor = find(name, {rows, width});
  std::vector<float> values(rows * width);
  if (arena_ == nullptr) return values;
  const Buffer wide = backend_.allocate(rows * width * int64_t{sizeof(float)});
  widen(tensor, TensorView::contiguous(wide.data(), DType::f32, {1, rows * width}, backend_.device));
  backend_.copy(values.data(), wide.data(), rows * width * int64_t{sizeof(float)});
  return values;
}

}  // namespace plait
