#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "plait/core/dtype.h"

namespace plait {

enum class Device : uint8_t { cpu, cuda };

/// A strided view of elements that someone else owns. Strides count elements. The default view means "absent".
struct TensorView {
  static constexpr int kMaxRank = 4;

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

  /// The address of an element, or of the first one under some leading indices.
  std::byte* address(int64_t i = 0, int64_t j = 0) const {
    return static_cast<std::byte*>(data) + (i * strides[0] + j * strides[1]) * (bit_width(dtype) / 8);
  }

  float* floats(int64_t i = 0, int64_t j = 0) const {
    return static_cast<float*>(data) + i * strides[0] + j * strides[1];
  }

  TensorView slice(int axis, int64_t first, int64_t count) const {
    TensorView view = *this;
    view.data = address() + first * strides[axis] * (bit_width(dtype) / 8);
    view.shape[axis] = count;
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

  /// Swaps the first two axes.
  TensorView transposed() const {
    TensorView view = *this;
    std::swap(view.shape[0], view.shape[1]);
    std::swap(view.strides[0], view.strides[1]);
    return view;
  }
};

}  // namespace plait
