#pragma once

// Tensors as kernels see them. The element type is chosen at run time, by a branch that all threads take alike. Kernels
// whose speed depends on the type take it as a template argument instead.

#include <array>
#include <type_traits>

#include "plait/backend/cuda/hardware.h"
#include "plait/core/tensor.h"

namespace plait::cuda {

PLAIT_DEVICE float widened(float value) { return value; }
PLAIT_DEVICE float widened(Bf16 half) { return float_of(uint32_t{half.bits} << 16); }

/// The nearest `T`.
template <class T>
PLAIT_DEVICE T narrowed(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return {static_cast<uint16_t>(narrow_pair<T>(value, 0))};
  }
}

/// Calls `visit` with a value of the type.
template <class Visit>
void visit_float_type(DType dtype, const Visit& visit) {
  dtype == DType::f32 ? visit(float{}) : dtype == DType::bf16 ? visit(Bf16{}) : visit(F16{});
}

/// A tensor of up to four axes. Missing axes have a stride of 0.
struct View {
  View() = default;
  View(const TensorView& tensor) : data(tensor ? tensor.data : nullptr), dtype(tensor.dtype) {
    for (int axis = 0; axis < std::min(tensor.rank, 4); ++axis) strides[axis] = tensor.strides[axis];
  }

  struct Element {
    PLAIT_DEVICE operator float() const {
      if (dtype == DType::f32) return as<float>();
      return dtype == DType::bf16 ? widened(as<Bf16>()) : widened(as<F16>());
    }

    PLAIT_DEVICE void set(float value) const {
      if (dtype == DType::f32) {
        as<float>() = value;
      } else {
        const uint32_t pair = dtype == DType::bf16 ? narrow_pair<Bf16>(value, 0) : narrow_pair<F16>(value, 0);
        as<uint16_t>() = static_cast<uint16_t>(pair);
      }
    }

    PLAIT_DEVICE int64_t index() const { return dtype == DType::int32 ? as<int32_t>() : as<int64_t>(); }

    PLAIT_DEVICE void set_index(int64_t value) const {
      if (dtype == DType::int32) {
        as<int32_t>() = static_cast<int32_t>(value);
      } else {
        as<int64_t>() = value;
      }
    }

    template <class T>
    PLAIT_DEVICE T& as() const {
      return static_cast<T*>(data)[offset];
    }

    void* data;
    int64_t offset;
    DType dtype;
  };

  constexpr explicit operator bool() const { return data != nullptr; }

  PLAIT_DEVICE Element operator()(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return {data, i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3], dtype};
  }

  void* data = nullptr;
  DType dtype = DType::f32;
  std::array<int64_t, 4> strides{};
};

/// A tensor of any rank, viewed as [rows, last axis]. Rows are numbered by the extents of `like`.
class FlatView {
 public:
  FlatView(const TensorView& tensor) : FlatView(tensor, tensor) {}
  FlatView(const TensorView& tensor, const TensorView& like)
      : data_(tensor.data),
        dtype_(tensor.dtype),
        last_(std::max(like.rank - 1, 0)),
        extents_(like.shape),
        strides_(tensor.strides) {}

  PLAIT_DEVICE View::Element operator()(int64_t row, int64_t column) const {
    int64_t offset = column * strides_[last_];
    PLAIT_NO_UNROLL
    for (int axis = last_ - 1; axis > 0; row /= extents_[axis--]) offset += row % extents_[axis] * strides_[axis];
    return {data_, offset + row * strides_[0], dtype_};
  }

 private:
  void* data_;
  DType dtype_;
  int last_;
  std::array<int64_t, TensorView::kMaxRank> extents_;
  std::array<int64_t, TensorView::kMaxRank> strides_;
};

/// A vector is this many neighbouring elements, which take one or two loads.
constexpr int kVectorSize = 8;
using FloatVector = std::array<float, kVectorSize>;

/// The address must be aligned.
template <class T>
PLAIT_DEVICE FloatVector load_vector(const T* first) {
  FloatVector vector;
  const Quad low = load_quad(first);
  if constexpr (std::is_same_v<T, float>) {
    const Quad high = load_quad(first + kVectorSize / 2);
    PLAIT_UNROLL
    for (int i = 0; i < kVectorSize; ++i) vector[i] = float_of(i < 4 ? low[i % 4] : high[i % 4]);
  } else {
    PLAIT_UNROLL
    for (int i = 0; i < kVectorSize; ++i) vector[i] = widened(T{static_cast<uint16_t>(low[i / 2] >> i % 2 * 16)});
  }
  return vector;
}

template <class T>
PLAIT_DEVICE Quad narrow_vector(const FloatVector& x) {
  return {narrow_pair<T>(x[0], x[1]), narrow_pair<T>(x[2], x[3]), narrow_pair<T>(x[4], x[5]),
          narrow_pair<T>(x[6], x[7])};
}

/// The address must be aligned.
template <class T>
PLAIT_DEVICE void store_vector(T* first, const FloatVector& x) {
  if constexpr (std::is_same_v<T, float>) {
    store_quad(first, {bits_of(x[0]), bits_of(x[1]), bits_of(x[2]), bits_of(x[3])});
    store_quad(first + kVectorSize / 2, {bits_of(x[4]), bits_of(x[5]), bits_of(x[6]), bits_of(x[7])});
  } else {
    store_quad(first, narrow_vector<T>(x));
  }
}

}  // namespace plait::cuda
