#include "plait/generate/checkpoint/joined_matrix.h"

#include <algorithm>
#include <numeric>

#include "plait/core/threads.h"

namespace plait {
namespace {

/// Matrices pass through host memory in slabs of about this size, so loading needs little beyond the weights.
constexpr int64_t kSlabBytes = 4 * kMiB;
/// Each task of packing allocates memory for its rows, so there are only enough tasks to keep the threads even.
constexpr int64_t kPackingTasksPerThread = 4;

/// Calls `visit(index of the part, its stored outputs, where they begin within wanted)` for each part that has some.
template <class Visit>
void for_each_overlap(std::span<const JoinedMatrix::Part> parts, Interval wanted, const Visit& visit) {
  for (int64_t index = 0, top = 0; index < std::ssize(parts); top += parts[index++].outputs.size()) {
    const Interval kept = parts[index].outputs;
    const Interval shared = overlap(wanted, {top, top + kept.size()});
    if (!shared.empty()) visit(index, shared + (kept.begin - top), shared.begin - wanted.begin);
  }
}

}  // namespace

int64_t JoinedMatrix::outputs() const {
  int64_t total = 0;
  for (const Part& part : parts) total += part.outputs.size();
  return total;
}

DType JoinedMatrix::dtype() const {
  const DType first = parts.front().tensor.dtype;
  return std::ranges::all_of(parts, [&](const Part& part) { return part.tensor.dtype == first; }) ? first : DType::f32;
}

TensorView JoinedMatrix::read(const TensorSource& source, Interval wanted, Buffer& staging) const {
  const bool is_computed = std::ranges::any_of(parts, [](const Part& part) { return part.tensor.compute != nullptr; });
  const DType type = is_computed || update != nullptr ? DType::f32 : dtype();
  auto* memory = ensure_capacity<std::byte>(staging, wanted.size() * inputs.size() * bit_width(type) / 8);
  const TensorView matrix = transposed
                                ? TensorView::contiguous(memory, type, {inputs.size(), wanted.size()}).transposed()
                                : TensorView::contiguous(memory, type, {wanted.size(), inputs.size()});
  for_each_overlap(parts, wanted, [&](int64_t part, Interval stored, int64_t first) {
    const TensorView out = matrix.slice(0, first, stored.size());
    transposed ? read_tensor(source, parts[part].tensor, inputs, stored, out.transposed())
               : read_tensor(source, parts[part].tensor, stored, inputs, out);
  });
  if (update != nullptr) {
    const Interval all{0, inputs.size()};
    transposed ? update->add_to(matrix.transposed(), all, wanted, true) : update->add_to(matrix, wanted, all, false);
  }
  return matrix;
}

std::optional<WeightFormat> JoinedMatrix::block_format() const {
  const QuantizedTensor* first = parts.front().tensor.blocks.get();
  const auto agrees = [&](const Part& part) {
    const QuantizedTensor* own = part.tensor.blocks.get();
    return own != nullptr && own->format == first->format && own->order == first->order;
  };
  if (transposed || update != nullptr || !std::ranges::all_of(parts, agrees)) return std::nullopt;
  const int64_t width = parts.front().tensor.width();
  const auto aligned_block = [&](int64_t block) {
    const int64_t common = block >= width ? 0 : std::gcd(block, inputs.begin);  // One block may span a row.
    return static_cast<int32_t>(std::gcd(common, WeightFormat::kLargestBlock));
  };
  WeightFormat format = first->format;
  format.scale.block = aligned_block(format.scale.block);
  if (format.super_scale) format.super_scale.block = aligned_block(format.super_scale.block);
  const bool fits = format.scale.block >= WeightFormat::kSmallestBlock &&
                    (!format.super_scale || format.super_scale.block == WeightFormat::kLargestBlock) &&
                    (!format.has_order || inputs.size() == width);
  return fits ? std::optional(format) : std::nullopt;
}

void JoinedMatrix::pack(const Backend& backend, const TensorSource& source, const PackedMatrix& matrix,
                        PackingMemory& staging) const {
  if (matrix.format == block_format()) return pack_blocks(backend, matrix);
  // A transposed slab takes a read for each input, so it should be wide.
  const int64_t slab_bytes = transposed ? 4 * kSlabBytes : kSlabBytes;
  const int64_t slab_rows = round_up(ceil_div(slab_bytes, 4 * matrix.inputs), 2 * PackedMatrix::kPackAlignment);
  for (int64_t first = 0; first < matrix.outputs; first += slab_rows) {
    const Interval slab{first, std::min(first + slab_rows, matrix.outputs)};
    backend.pack({.matrix = matrix,
                  .first_output = first,
                  .weights = read(source, slab, staging[0]),
                  .up = matrix.gated ? read(source, slab + matrix.outputs, staging[1]) : TensorView()});
  }
}

void JoinedMatrix::pack_blocks(const Backend& backend, const PackedMatrix& matrix) const {
  constexpr int64_t kRows = PackedMatrix::kPackAlignment;
  const TensorInfo& tensor = parts.front().tensor;
  const WeightFormat& format = tensor.blocks->format;
  std::vector<QuantizedTensor::Reader> readers;
  readers.reserve(parts.size());
  for (const Part& part : parts) readers.push_back(part.tensor.blocks->open(part.outputs));
  const auto read_rows = [&](Interval wanted, const QuantizedRows& memory) {
    for_each_overlap(parts, wanted, [&](int64_t part, Interval stored, int64_t first) {
      readers[part](stored.begin, memory.first(first + stored.size()).subspan(first));
    });
    return memory.first(wanted.size());
  };
  const int64_t slabs = ceil_div(matrix.outputs, kRows);
  const int64_t tasks = std::min(slabs, kPackingTasksPerThread * thread_count());
  parallel_for(tasks, [&](int64_t task) {
    const QuantizedRows weights(format, kRows, tensor.width());
    const QuantizedRows up(format, matrix.gated ? kRows : 0, tensor.width());
    for (auto [slab, end] = share(slabs, tasks, task); slab < end; ++slab) {
      const Interval rows{slab * kRows, std::min((slab + 1) * kRows, matrix.outputs)};
      backend.pack_quantized({.matrix = matrix,
                              .first_output = rows.begin,
                              .format = format,
                              .first_input = inputs.begin,
                              .weights = read_rows(rows, weights),
                              .up = matrix.gated ? read_rows(rows + matrix.outputs, up) : up.first(0),
                              .order = tensor.blocks->order});
    }
  });
}

}  // namespace plait
