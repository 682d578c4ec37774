#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <utility>

#include "plait/core/dtype.h"

namespace plait {

enum class Device : uint8_t { cpu, cuda };

/// Where kernels run, one after another. On a CPU that is a team of threads.
struct Stream {
  int threads = 0;  // 0 means the physical cores that affinity and cgroups allow.
  int gpu = 0;      // The GPU that holds the tensors, if one does.
  /// A cudaStream_t. Operators queue their work on it, or else on the default stream, and do not wait for the end.
  std::optional<void*> cuda{};
};

/// A strided view of elements that someone else owns. Strides count elements. The default view means "absent".
///
/// int4 elements lie two to a byte along the last axis, the first in the low bits, and each row starts a byte.
struct TensorView {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::f32;
  Device device = Device::cpu;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  static TensorView contiguous(void* data, DType dtype, std::initializer_list<int64_t> shape,
                               Device device = Device::cpu) {
    TensorView view{.data = data, .dtype = dtype, .device = device};
    for (const int64_t extent : shape) view.shape[view.rank++] = extent;
    int64_t stride = 1;
    for (int axis = view.rank - 1; axis >= 0; stride *= view.shape[axis--]) view.strides[axis] = stride;
    return view;
  }

  explicit operator bool() const { return rank > 0; }

  /// The extent of the last axis.
  int64_t width() const { return rank > 0 ? shape[rank - 1] : 0; }

  int64_t size() const {
    int64_t elements = rank > 0 ? 1 : 0;
    for (int axis = 0; axis < rank; ++axis) elements *= shape[axis];
    return elements;
  }

  std::byte* address_at(int64_t offset) const { return static_cast<std::byte*>(data) + offset * bit_width(dtype) / 8; }

  /// The address of an element, or of the first one under some leading indices.
  std::byte* address(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return address_at(i * strides[0] + j * strides[1] + k * strides[2]);
  }

  float* floats(int64_t i = 0, int64_t j = 0) const {
    return static_cast<float*>(data) + i * strides[0] + j * strides[1];
  }

  TensorView slice(int axis, int64_t first, int64_t count) const {
    TensorView view = *this;
    view.data = address_at(first * strides[axis]);
    view.shape[axis] = count;
    return view;
  }

  /// What lies under one index of the first axis. Of an absent view, this and `with_axis` are absent too.
  TensorView operator[](int64_t index) const {
    if (rank == 0) return {};
    TensorView view{.data = address(index), .dtype = dtype, .device = device, .rank = rank - 1};
    std::copy_n(shape.begin() + 1, view.rank, view.shape.begin());
    std::copy_n(strides.begin() + 1, view.rank, view.strides.begin());
    return view;
  }

  /// With a new axis in this place, along which it repeats.
  TensorView with_axis(int axis, int64_t extent = 1) const {
    if (rank == 0) return {};
    TensorView view = *this;
    std::copy(shape.begin() + axis, shape.begin() + rank, view.shape.begin() + axis + 1);
    std::copy(strides.begin() + axis, strides.begin() + rank, view.strides.begin() + axis + 1);
    view.shape[axis] = extent;
    view.strides[axis] = 0;
    ++view.rank;
    return view;
  }

  /// [..., n] becomes [..., n / width, width].
  TensorView split_last(int64_t width) const {
    TensorView view = *this;
    view.shape[rank] = width;
    view.strides[rank] = strides[rank - 1];
    view.shape[rank - 1] /= width;
    view.strides[rank - 1] *= width;
    ++view.rank;
    return view;
  }

  TensorView transposed(int first = 0, int second = 1) const {
    TensorView view = *this;
    std::swap(view.shape[first], view.shape[second]);
    std::swap(view.strides[first], view.strides[second]);
    return view;
  }
};

}  // namespace plait
