// The operators' matmuls: all groups at once in tiles, or one by one through cuBLASLt.

#include <cstdlib>
#include <utility>

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/matmul/library_matmul.h"
#include "plait/backend/cuda/kernels/moe/kernels.h"
#include "plait/backend/cuda/kernels/moe/row_pieces.h"
#include "plait/backend/cuda/kernels/moe/tiled_product.h"

namespace plait::cuda {
namespace {

/// Puts indices in scratch memory. They travel as arguments of kernels, which unlike a copy can be part of a graph.
TensorView sent_as_arguments(const TensorView& host) {
  constexpr int64_t kEach = 256;
  auto* sent = scratch<int64_t>(ScratchArea::third, host.size());
  for (int64_t first = 0; first < host.size(); first += kEach) {
    const int64_t count = std::min(host.size() - first, kEach);
    std::array<int64_t, kEach> values{};
    for (int64_t i = 0; i < count; ++i) values[i] = index_of(host, first + i);
    for_elements(1, count, [=] PLAIT_LAMBDA(int64_t, int64_t i) { sent[first + i] = values[i]; });
  }
  return TensorView::contiguous(sent, DType::int64, {host.size()}, Device::cuda);
}

/// The matrix, or a copy, with rows of whole vectors. Its width must be a multiple of theirs.
TensorView with_vector_rows(const TensorView& matrix, ScratchArea area) {
  if (has_vector_rows(matrix)) return matrix;
  const TensorView copied = scratch_matrix(area, matrix.dtype, matrix.shape[0], matrix.width());
  convert(matrix, copied);
  return copied;
}

/// cuBLASLt is faster at arithmetic. That pays for its launches once each group keeps the whole GPU busy.
bool has_large_groups(const TiledProduct& product, int64_t groups) {
  constexpr double kLargeGroupRows = 1024;
  constexpr double kLargeMatrix = 8 << 20;
  const double rows = product.x.shape[product.groups_inputs() ? 1 : 0];
  const double matrix = static_cast<double>(product.x.size()) * product.out.width() / rows;
  return rows >= kLargeGroupRows * groups && matrix >= kLargeMatrix;
}

bool can_be_tiled(const TiledProduct& product) {
  const TensorView& x = product.x;
  if (x.dtype == DType::f32 || x.size() == 0 || product.out.size() == 0) return false;
  const auto fits_32_bits = [](const TensorView& tensor) {
    const int64_t line_stride =
        std::max(std::abs(tensor.strides[tensor.rank - 2]), std::abs(tensor.strides[tensor.rank - 1]));
    return std::max(std::ranges::max(tensor.shape), line_stride) <= GroupList::kMaxRows;
  };
  if (!fits_32_bits(x) || !fits_32_bits(product.w)) return false;
  if (product.groups_inputs()) return x.shape[0] % kVectorSize == 0 && product.w.width() % kVectorSize == 0;
  const auto both = [&](int axis) {
    return has_vector_rows(product.w.transposed(axis, 2)) && has_vector_rows(product.up.transposed(axis, 2));
  };
  return x.width() % kVectorSize == 0 && (both(1) || both(2));
}

/// A block sums 32 columns of a group. Its threads take the rows in turns.
template <class Piece>
struct SumGroupsKernel {
  static constexpr int kThreads = 256;
  static constexpr int kColumns = 32;
  static constexpr int kAcross = kColumns / Piece::kSize;
  static constexpr int kDown = kThreads / kAcross;
  using SharedMemory = std::array<std::array<typename Piece::Floats, kAcross>, kDown>;

  PLAIT_DEVICE void operator()(SharedMemory& shared) const {
    const int group = block_index() / blocks_per_group;
    const int across = thread_index() % kAcross;
    const int64_t column = int64_t{block_index() % blocks_per_group} * kColumns + across * Piece::kSize;
    const int64_t end = column < width ? groups[group].end : 0;
    typename Piece::Floats sums{};
    for (int64_t row = groups[group].begin + thread_index() / kAcross; row < end; row += kDown)
      add_weighted(sums, 1, Piece::load(x(row, column)));
    shared[thread_index() / kAcross][across] = sums;
    sync_block();
    if (thread_index() >= kAcross || column >= width) return;
    PLAIT_NO_UNROLL
    for (int down = 1; down < kDown; ++down) add_weighted(sums, 1, shared[down][across]);
    Piece::store(out(group, column), sums);
  }

  View x;
  View out;
  const Interval* groups;
  int64_t width;
  int blocks_per_group;
};

}  // namespace

bool grouped_product(const GroupedProduct& call) {
  const Product& whole = call.whole;
  const TensorView& list = call.groups.counts ? call.groups.counts : call.groups.ends;
  TiledProduct product{.x = whole.x.values,
                       .w = whole.linear.w.values,
                       .up = whole.up.w.values,
                       .bias = whole.linear.bias.with_axis(1),
                       .up_bias = whole.up.bias.with_axis(1),
                       .activation = whole.activation,
                       .out = whole.out};
  if (!can_be_tiled(product) || has_large_groups(product, list.size())) return false;
  if (product.groups_inputs()) {
    // outᵀ = wᵀ·xᵀ, and a result is best written along its contiguous axis.
    if (product.out.strides[1] == 1) {
      product.x = std::exchange(product.w, product.x.transposed()).transposed();
      product.bias = product.bias.transposed(1, 2);
      product.out = product.out.transposed(1, 2);
    }
    product.x = with_vector_rows(product.x.transposed(), ScratchArea::first).transposed();
    product.w = with_vector_rows(product.w, ScratchArea::second);
  } else {
    product.x = with_vector_rows(product.x, ScratchArea::first);
  }
  product.groups = {in_host_memory(list) ? sent_as_arguments(list) : list, !call.groups.counts,
                    static_cast<int>(list.size()),
                    static_cast<int>(product.x.shape[call.split == ops::Split::k ? 1 : 0])};
  tiled_product(product);
  return true;
}

void products(std::span<const Product> list) {
  for (const Product& product : list) {
    const TensorView& up = product.up.w.values;
    const int64_t rows = product.out.shape[0];
    const TensorView both = scratch_matrix(ScratchArea::third, DType::f32, (up ? 2 : 1) * rows, product.out.width());
    const TensorView sums = both.slice(0, 0, rows);
    const TensorView up_sums = both.slice(0, both.shape[0] - rows, rows);
    multiply(product.x.values, product.linear.w.values, sums);
    if (up) multiply(product.x.values, up, up_sums);
    finish(sums, up_sums,
           {.bias = product.linear.bias,
            .up_bias = product.up.bias,
            .out = product.out,
            .activation = product.activation,
            .gated = static_cast<bool>(up)});
  }
}

void sum_groups(const TensorView& x, std::span<const Interval> groups, const TensorView& out) {
  const TensorView bounds = sent_as_arguments(
      TensorView::contiguous(const_cast<Interval*>(groups.data()), DType::int64, {2 * std::ssize(groups)}));
  visit_row_piece({x, out}, [&]<class Piece>(Piece) {
    using Kernel = SumGroupsKernel<Piece>;
    const int64_t blocks = ceil_div(out.width(), Kernel::kColumns);
    launch(std::ssize(groups) * blocks,
           Kernel{x, out, static_cast<const Interval*>(bounds.data), out.width(), static_cast<int>(blocks)});
  });
}

}  // namespace plait::cuda
