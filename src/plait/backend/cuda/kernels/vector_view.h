#pragma once

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {

/// A tensor of floats whose last axis is read and written a vector at a time, where its strides allow.
struct VectorView : View {
  VectorView() = default;
  VectorView(const TensorView& tensor) : VectorView(tensor, std::max(tensor.rank, 1), tensor ? tensor.width() : 0) {}
  VectorView(const View& view, int rank, int64_t width) : View(view), width(width), step(strides[rank - 1]) {
    strides[rank - 1] = 0;
    auto bits = reinterpret_cast<uintptr_t>(data);
    for (const int64_t stride : strides) bits |= stride * bit_width(dtype) / 8;
    aligned = step == 1 && bits % sizeof(Quad) == 0;
  }

  /// From `first`, a multiple of `kVectorSize`, in the row that the other indices name. Past the width are zeros.
  PLAIT_DEVICE FloatVector load(int64_t first, int64_t i, int64_t j = 0, int64_t k = 0) const {
    const Element at = element(first, i, j, k);
    if (!aligned || first + kVectorSize > width) return load_singly(at, width - first);
    if (dtype == DType::f32) return load_vector(&at.as<float>());
    return dtype == DType::bf16 ? load_vector(&at.as<Bf16>()) : load_vector(&at.as<F16>());
  }

  PLAIT_DEVICE void store(const FloatVector& values, int64_t first, int64_t i, int64_t j = 0, int64_t k = 0) const {
    const Element at = element(first, i, j, k);
    if (!aligned || first + kVectorSize > width) return store_singly(values, at, width - first);
    if (dtype == DType::f32) return store_vector(&at.as<float>(), values);
    dtype == DType::bf16 ? store_vector(&at.as<Bf16>(), values) : store_vector(&at.as<F16>(), values);
  }

  int64_t width = 0;
  int64_t step = 0;
  bool aligned = false;

 private:
  PLAIT_DEVICE Element element(int64_t first, int64_t i, int64_t j, int64_t k) const {
    return {data, (*this)(i, j, k).offset + first * step, dtype};
  }

  PLAIT_OUT_OF_LINE FloatVector load_singly(Element at, int64_t count) const {
    FloatVector values{};
    PLAIT_UNROLL
    for (int i = 0; i < kVectorSize; ++i, at.offset += step) {
      if (i < count) values[i] = at;
    }
    return values;
  }

  PLAIT_OUT_OF_LINE void store_singly(FloatVector values, Element at, int64_t count) const {
    PLAIT_UNROLL
    for (int i = 0; i < kVectorSize; ++i, at.offset += step) {
      if (i < count) at.set(values[i]);
    }
  }
};

/// `formula(the vectors' elements at one place)`, for each place.
template <class Formula, class... Vectors>
PLAIT_DEVICE FloatVector map_vectors(const Formula& formula, const Vectors&... vectors) {
  FloatVector results;
  PLAIT_UNROLL
  for (int i = 0; i < kVectorSize; ++i) results[i] = formula(vectors[i]...);
  return results;
}

template <class Body>
struct VectorwiseKernel {
  static constexpr int kThreads = 128;

  PLAIT_DEVICE void operator()() const {
    const int64_t index = int64_t{block_index()} * kThreads + thread_index();
    if (index < rows * vectors) body(index / vectors, index % vectors * kVectorSize);
  }

  int64_t rows;
  int64_t vectors;
  Body body;
};

/// Calls `body(row, the first column)` for each vector.
template <class Body>
void for_row_vectors(int64_t rows, int64_t width, const Body& body) {
  const int64_t vectors = ceil_div(width, kVectorSize);
  launch(ceil_div(rows * vectors, VectorwiseKernel<Body>::kThreads), VectorwiseKernel<Body>{rows, vectors, body});
}

}  // namespace plait::cuda
