#include "plait/generate/checkpoint/weights.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "plait/core/check.h"
#include "plait/core/integers.h"
#include "plait/core/threads.h"

namespace plait {
namespace {

/// Tensors are compared in smaller pieces, since two that differ nearly always do so at once.
constexpr int64_t kComparedBytes = 256 * kKiB;

JoinedMatrix rows_of(const TensorInfo& tensor, Interval rows) { return {{{tensor, rows}}, {0, tensor.width()}}; }

}  // namespace

Weights::Weights(const Backend& backend, const TensorSource& source, Adapters& adapters, FormatChoice choose_format,
                 WeightShard shard, std::byte* arena, std::function<void(int64_t)> on_progress)
    : backend_(backend),
      source_(source),
      finder_(source),
      adapters_(adapters),
      choose_format_(std::move(choose_format)),
      shard_(shard),
      arena_(arena),
      on_progress_(std::move(on_progress)) {
  for (const std::string& name : source.names()) {
    require<CheckpointError>(name.find(".lora_") == std::string::npos, "the checkpoint holds the tensor ", name,
                             " of an adapter: merge the adapter into the weights, as PEFT's merge_and_unload does");
  }
}

void Weights::allow_prefix(const std::string& prefix) {
  finder_.allow_prefix(prefix);
  if (adapters_.merged) adapters_.merged->allow_prefix(prefix);
  for (Adapter& adapter : adapters_.side_by_side) adapter.allow_prefix(prefix);
}

void Weights::ignore(const std::string& start) {
  finder_.mark_all_used(start);
  if (adapters_.merged) adapters_.merged->ignore(start);
  for (Adapter& adapter : adapters_.side_by_side) adapter.ignore(start);
}

TensorInfo Weights::find(const std::string& name, const std::vector<int64_t>& shape, bool transposed,
                         const std::string& stand_in) {
  const auto find_base = [&] {
    // If an adapter has added tokens, the stand-in is its own too.
    if (!stand_in.empty() && stand_in != name && !has(stand_in, shape)) return find(stand_in, shape);
    return finder_.find(stand_in.empty() ? name : stand_in, shape);
  };
  if (!adapters_.merged) return find_base();
  finder_.mark_all_used(name);  // The adapter may replace it.
  return adapters_.merged->merge(name, shape, transposed, source_, find_base);
}

std::vector<LowRankTerm> Weights::low_rank_terms(std::span<const Part> parts, int64_t inputs, Interval kept_inputs) {
  const auto columns = [&](const std::vector<float>& matrix, int64_t rank, std::span<const Interval> places) {
    std::vector<float> kept;
    for (auto row = matrix.begin(); row != matrix.end(); row += std::ssize(matrix) / rank) {
      for (const auto [begin, end] : places) kept.insert(kept.end(), row + begin, row + end);
    }
    return constant(std::move(kept), rank);
  };
  std::vector<LowRankTerm> terms;
  for (int32_t index = 0; Adapter& adapter : adapters_.side_by_side) {
    for (int64_t first = 0; const Part& part : parts) {
      if (const auto update = adapter.find_update(part.name, inputs, part.outputs, transposed_)) {
        terms.push_back({index, first, columns(update->down, update->rank, {&kept_inputs, 1}),
                         columns(update->up, update->rank, part.places())});
      }
      first += part.kept.size();
    }
    ++index;
  }
  return terms;
}

JoinedMatrix Weights::find_layers(std::span<const Part> parts, int64_t inputs) {
  JoinedMatrix joined{.inputs = {0, inputs}, .transposed = transposed_};
  for (const Part& part : parts) {
    const auto shape = transposed_ ? std::vector{inputs, part.outputs} : std::vector{part.outputs, inputs};
    const TensorInfo tensor = find(part.name + ".weight", shape, transposed_);
    for (const Interval place : part.places()) joined.parts.push_back({tensor, place});
  }
  return joined;
}

std::byte* Weights::place(int64_t bytes) {
  if (on_progress_ && arena_ != nullptr) on_progress_(bytes_);
  std::byte* start = arena_ != nullptr ? arena_ + bytes_ : nullptr;
  bytes_ += round_up(bytes, kCacheLine);
  return start;
}

WeightFormat Weights::format_for(const JoinedMatrix& stored, MatrixRole role) const {
  const bool is_quantized =
      std::ranges::all_of(stored.parts, [](const auto& part) { return part.tensor.is_quantized; });
  return choose_format_({stored.parts.front().tensor.name, role, stored.dtype(), is_quantized, stored.block_format()});
}

PackedMatrix Weights::pack(const JoinedMatrix& stored, MatrixRole role, bool gated) {
  return pack(stored, role, format_for(stored, role), gated);
}

/// If `gated`, the first half of the outputs is the gate, and the second is up.
PackedMatrix Weights::pack(const JoinedMatrix& stored, MatrixRole role, const WeightFormat& format, bool gated) {
  const bool is_table = role == MatrixRole::vocabulary || role == MatrixRole::small_table;
  const bool is_loaded = list_ == nullptr || !list_->streams_layers || is_table;
  PackedMatrix matrix{
      .format = format, .outputs = stored.outputs() / (gated ? 2 : 1), .inputs = stored.inputs.size(), .gated = gated};
  matrix.data = place(is_loaded ? backend_.packed_bytes(matrix) : 1);
  if (arena_ == nullptr) return matrix;
  if (is_loaded) stored.pack(backend_, source_, matrix, staging_);
  if (list_ != nullptr) list_->matrices.push_back({matrix, stored, role, is_loaded});
  return matrix;
}

/// The parts' vectors, end to end.
TensorView Weights::vectors(std::span<const Part> parts, const std::string& suffix) {
  int64_t size = 0;
  for (const Part& part : parts) size += part.kept.size();
  const auto all = TensorView::contiguous(place(size * int64_t{sizeof(float)}), DType::f32, {1, size}, backend_.device);
  int64_t first = 0;
  for (const Part& part : parts) {
    const TensorInfo tensor = find(part.name + suffix, {part.outputs});
    for (const Interval place : part.places()) {
      const JoinedMatrix row{{{tensor, {0, 1}}}, place};
      if (arena_ != nullptr) backend_.widen(row.read(source_, {0, 1}, staging_[0]), all.slice(1, first, place.size()));
      first += place.size();
    }
  }
  return all;
}

Linear Weights::load(std::span<const Part> parts, int64_t inputs, Interval kept_inputs, Bias bias) {
  std::vector<std::pair<JoinedMatrix, WeightFormat>> matrices;
  for (const Part& part : parts) {
    JoinedMatrix stored = find_layers({&part, 1}, inputs);
    stored.inputs = kept_inputs;
    const WeightFormat format = format_for(stored, part.role);
    if (!matrices.empty()) {
      auto [joined, earlier] = matrices.back();
      joined.parts.insert(joined.parts.end(), stored.parts.begin(), stored.parts.end());
      const bool loses_blocks = format == stored.block_format() && format != joined.block_format();
      if ((is_float(format) && is_float(earlier)) || (format == earlier && !loses_blocks)) {
        matrices.back() = {std::move(joined), common_format(format, earlier)};
        continue;
      }
    }
    matrices.emplace_back(std::move(stored), format);
  }
  const auto& [first, first_format] = matrices.front();
  if (!stored_dtype_) stored_dtype_ = first.dtype();
  Linear linear{pack(first, MatrixRole::layer, first_format, /*gated=*/false)};
  for (const auto& [stored, format] : std::span(matrices).subspan(1))
    linear.further_weights.push_back(pack(stored, MatrixRole::layer, format, /*gated=*/false));
  if (bias == Bias::yes) linear.bias = vectors(parts, ".bias");
  linear.adapters = low_rank_terms(parts, inputs, kept_inputs);
  return linear;
}

Linear Weights::linear(const std::vector<Part>& parts, int64_t inputs, Bias bias) {
  return load(parts, inputs, {0, inputs}, bias);
}

Linear Weights::transposed_linear(const Part& part, int64_t inputs) {
  const auto [tensor, outputs] = find_layers({&part, 1}, inputs).parts.front();
  Linear linear{
      .weights = pack({.parts = {{tensor, {0, inputs}}}, .inputs = outputs, .transposed = true}, MatrixRole::layer),
      .adapters = low_rank_terms({&part, 1}, inputs, {0, inputs})};
  for (LowRankTerm& term : linear.adapters) std::swap(term.down, term.up);
  return linear;
}

Linear Weights::small_linear(const std::vector<Part>& parts, int64_t inputs, Bias bias) {
  return {.weights = pack(find_layers(parts, inputs), MatrixRole::small_table),
          .bias = bias == Bias::yes ? vectors(parts, ".bias") : TensorView(),
          .adapters = low_rank_terms(parts, inputs, {0, inputs})};
}

Linear Weights::summed_linear(const Part& part, int64_t inputs, Portion kept, Bias bias) {
  Part last = part;
  last.role = MatrixRole::block_output;
  Linear linear = load({&last, 1}, inputs, kept, bias);
  if (!shard_.is_last()) linear.bias = {};
  linear.is_owner = kept.is_owner;
  return linear;
}

Linear Weights::gated_linear(const Part& gate, const Part& up, int64_t inputs, Bias bias) {
  const std::array parts{gate, up};
  Linear linear{.weights = pack(find_layers(parts, inputs), MatrixRole::layer, /*gated=*/true),
                .adapters = low_rank_terms(parts, inputs, {0, inputs})};
  if (bias == Bias::yes) {
    linear.bias =
        TensorView::contiguous(vectors(parts, ".bias").data, DType::f32, {2, gate.kept.size()}, backend_.device);
  }
  return linear;
}

bool Weights::hold_the_same(const TensorInfo& a, const TensorInfo& b) {
  if (a.name == b.name) return true;
  if (a.read_dtype() != b.read_dtype() || a.shape != b.shape) return false;
  const int64_t row_bytes = a.width() * bit_width(a.read_dtype()) / 8;
  const int64_t rows_at_once = ceil_div(kComparedBytes, row_bytes);
  for (int64_t first = 0; first < a.rows(); first += rows_at_once) {
    const Interval rows{first, std::min(first + rows_at_once, a.rows())};
    const TensorView one = rows_of(a, {0, a.rows()}).read(source_, rows, staging_[0]);
    const TensorView other = rows_of(b, {0, b.rows()}).read(source_, rows, staging_[1]);
    if (std::memcmp(one.data, other.data, rows.size() * row_bytes) != 0) return false;
  }
  return true;
}

PackedMatrix Weights::vocabulary_table(std::span<const std::string> names, int64_t tokens, int64_t width) {
  const auto stored = std::ranges::find_if(names, [&](const std::string& name) { return has(name); });
  TensorInfo tensor = find(names.front(), {tokens, width}, /*transposed=*/false, stored == names.end() ? "" : *stored);
  if (adapters_.merged) tensor = adapters_.merged->with_trained_tokens(tensor, names, source_);
  for (const auto& [earlier, matrix] : vocabulary_tables_) {
    if (hold_the_same(earlier, tensor)) return matrix;
  }
  require(tokens >= shard_.ranks, "a vocabulary of ", tokens, " cannot be split among ", shard_.ranks, " ranks");
  const PackedMatrix matrix = pack(rows_of(tensor, shard_.of(tokens)), MatrixRole::vocabulary);
  vocabulary_tables_.emplace_back(tensor, matrix);
  return matrix;
}

TensorView Weights::vocabulary_bias(const std::string& name, int64_t tokens) {
  const std::vector<int64_t> shape = finder_.shape_of(name);
  // An adapter's new tokens get no bias, unless it brings its own.
  if (adapters_.merged && !adapters_.merged->replaces(name) && !shape.empty() && shape.back() < tokens) {
    std::vector<float> biases = host_floats(name, {shape.back()});
    biases.resize(tokens);
    return constant({biases.begin() + shard_.of(tokens).begin, biases.begin() + shard_.of(tokens).end});
  }
  return vectors(std::array{Part{name, tokens, shard_.of(tokens)}}, "");
}

PackedMatrix Weights::untied_head(const Part& part, int64_t width) {
  const std::array own{Part{part.name, part.outputs, shard_.of(part.outputs)}};
  return pack(find_layers(own, width), MatrixRole::vocabulary);
}

PackedMatrix Weights::small_table(const Part& part, int64_t width) {
  return pack(rows_of(find(part.name + ".weight", {part.outputs, width}), part.kept), MatrixRole::small_table);
}

PackedMatrix Weights::computed_table(int64_t rows, int64_t width, FunctionRef<float(int64_t, int64_t)> entry) {
  PackedMatrix matrix{.format = kF32Weights, .outputs = rows, .inputs = width};
  matrix.data = place(backend_.packed_bytes(matrix));
  if (arena_ == nullptr) return matrix;
  const auto table =
      TensorView::contiguous(ensure_capacity<float>(staging_[0], rows * width), DType::f32, {rows, width});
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

std::vector<float> Weights::host_floats(const std::string& name, const std::vector<int64_t>& shape) {
  const TensorInfo tensor = find(name, shape);
  return arena_ == nullptr ? std::vector<float>(tensor.rows() * tensor.width()) : read_floats(source_, tensor);
}

}  // namespace plait
