#pragma once

// Kernels that go along rows of any float type, a piece at a time. A piece is a vector where the tensors allow that,
// and otherwise one element.

#include <algorithm>
#include <initializer_list>

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {

/// Whether each row consists of whole, aligned vectors. That is true of an absent tensor.
inline bool has_vector_rows(const TensorView& tensor) {
  if (!tensor) return true;
  auto bytes = reinterpret_cast<uintptr_t>(tensor.data);
  for (int axis = 0; axis < tensor.rank - 1; ++axis) bytes |= tensor.strides[axis] * bit_width(tensor.dtype) / 8;
  return bytes % sizeof(Quad) == 0 && tensor.strides[tensor.rank - 1] == 1 && tensor.width() % kVectorSize == 0;
}

/// One element of a row.
struct OneElement {
  static constexpr int kSize = 1;
  using Floats = std::array<float, kSize>;
  using Fetched = float;

  static PLAIT_DEVICE Fetched fetch(View::Element first) { return first; }
  static PLAIT_DEVICE Floats widen(Fetched fetched, DType) { return {fetched}; }
  static PLAIT_DEVICE Floats load(View::Element first) { return {first}; }
  static PLAIT_DEVICE void store(View::Element first, const Floats& values) { first.set(values[0]); }
};

/// A vector of a row. A thread does not wait for what it has fetched until it widens it.
struct OneVector {
  static constexpr int kSize = kVectorSize;
  using Floats = FloatVector;
  using Fetched = std::array<Quad, 2>;

  static PLAIT_DEVICE Fetched fetch(View::Element first) {
    const bool is_wide = first.dtype == DType::f32;
    const Quad* quads = quads_at(first);
    return {load_quad(quads), is_wide ? load_quad(quads + 1) : Quad{}};
  }

  static PLAIT_DEVICE Floats widen(const Fetched& fetched, DType dtype) {
    Floats values;
    PLAIT_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const auto half = static_cast<uint16_t>(fetched[0][i / 2] >> i % 2 * 16);
      values[i] = dtype == DType::f32    ? float_of(fetched[i / 4][i % 4])
                  : dtype == DType::bf16 ? widened(Bf16{half})
                                         : widened(F16{half});
    }
    return values;
  }

  static PLAIT_DEVICE Floats load(View::Element first) { return widen(fetch(first), first.dtype); }

  static PLAIT_DEVICE void store(View::Element first, const Floats& x) {
    if (first.dtype == DType::f32) {
      store_vector(&first.as<float>(), x);
    } else {
      store_quad(quads_at(first), first.dtype == DType::bf16 ? narrow_vector<Bf16>(x) : narrow_vector<F16>(x));
    }
  }

 private:
  static PLAIT_DEVICE Quad* quads_at(View::Element first) {
    return reinterpret_cast<Quad*>(static_cast<std::byte*>(first.data) +
                                   first.offset * (first.dtype == DType::f32 ? 4 : 2));
  }
};

/// Calls `visit` with the largest kind of piece that suits all the tensors.
template <class Visit>
void visit_row_piece(std::initializer_list<TensorView> tensors, const Visit& visit) {
  std::ranges::all_of(tensors, has_vector_rows) ? visit(OneVector{}) : visit(OneElement{});
}

/// sums += weight·terms
template <size_t kSize>
PLAIT_DEVICE void add_weighted(std::array<float, kSize>& sums, float weight, const std::array<float, kSize>& terms) {
  PLAIT_UNROLL
  for (size_t i = 0; i < kSize; ++i) sums[i] += weight * terms[i];
}

template <class Piece, class Body>
struct RowPiecesKernel {
  static constexpr int kThreads = 128;

  PLAIT_DEVICE void operator()() const {
    const int64_t column = (int64_t{block_index() % blocks_per_row} * kThreads + thread_index()) * Piece::kSize;
    if (column < width) body(block_index() / blocks_per_row, column);
  }

  int64_t width;
  int blocks_per_row;
  Body body;
};

/// Has a thread call `body(row, first column)` for each piece.
template <class Piece, class Body>
void for_pieces(int64_t rows, int64_t width, const Body& body) {
  using Kernel = RowPiecesKernel<Piece, Body>;
  const int64_t blocks_per_row = ceil_div(width, Kernel::kThreads * Piece::kSize);
  launch(rows * blocks_per_row, Kernel{width, static_cast<int>(blocks_per_row), body});
}

}  // namespace plait::cuda
