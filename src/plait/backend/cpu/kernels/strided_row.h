#pragma once

// Reading and writing the last axis of a tensor of any type and stride, as vectors of floats.

#include "plait/backend/cpu/simd/vector.h"
#include "plait/backend/strided_operands.h"

namespace plait::cpu::PLAIT_ISA {

/// One row of a tensor, of any type and stride. Lanes past the end read as 0, and are not written. Values written to an
/// integer type are rounded to the nearest level.
struct StridedRow {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t stride = 1;
  int64_t size = 0;

  explicit operator bool() const { return data != nullptr; }
  bool is_dense() const { return stride == 1 && is_float(dtype); }

  StridedRow slice(int64_t first, int64_t count) const {
    return {data != nullptr ? data + first * stride * bit_width(dtype) / 8 : nullptr, dtype, stride, count};
  }

  Floats load(int64_t i) const;
  void store(int64_t i, Floats x) const;
  Floats load(int64_t i, int64_t count) const { return slice(0, i + count).load(i); }
  void store(int64_t i, int64_t count, Floats x) const { slice(0, i + count).store(i, x); }
  float operator[](int64_t i) const {
    if (dtype == DType::f32 && i < size) return reinterpret_cast<const float*>(data)[i * stride];
    return slice(i, 1).load(0)[0];
  }
  void fill(float value) const;
  void prefetch_start() const {
    for (int line = 0; data != nullptr && line < 4; ++line) prefetch_line(data + line * kCacheLine);
  }
};

/// A dense row whose type is known, for the loops that run at the speed of memory.
template <DType kDtype>
struct DenseRow {
  static constexpr int64_t kBytes = bit_width(kDtype) / 8;

  DenseRow(const StridedRow& row) : data(row.data), size(row.size) {}

  [[gnu::always_inline]] Floats load(int64_t i) const { return load(i, size - i); }
  [[gnu::always_inline]] void store(int64_t i, Floats x) const { store(i, size - i, x); }

  // With a constant count, these have no branch.
  [[gnu::always_inline]] Floats load(int64_t i, int64_t count) const {
    return load_as_floats(data + i * kBytes, kDtype, count);
  }
  [[gnu::always_inline]] void store(int64_t i, int64_t count, Floats x) const {
    if constexpr (kDtype == DType::f32) {
      store_some(data + i * kBytes, count, x);
    } else {
      store_some(data + i * kBytes, count, kDtype == DType::bf16 ? to_bf16(x) : to_f16(x));
    }
  }

  /// Two vectors' worth of elements, in the order that is quickest: for bf16 the even ones and then the odd ones.
  [[gnu::always_inline]] static std::array<Floats, 2> load_two(const std::byte* first) {
    if constexpr (kDtype == DType::bf16) {
      const auto both = PLAIT_ISA::load<Words>(first);
      return {low_bf16(both), high_bf16(both)};
    }
    return {load_as_floats(first, kDtype, kLanes), load_as_floats(first + kLanes * kBytes, kDtype, kLanes)};
  }
  [[gnu::always_inline]] static void store_two(std::byte* first, Floats a, Floats b) {
    if constexpr (kDtype == DType::bf16) return PLAIT_ISA::store(first, join_bf16(a, b));
    const DenseRow row({.data = first});
    row.store(0, kLanes, a);
    row.store(kLanes, kLanes, b);
  }

  std::byte* data;
  int64_t size;
};

/// Calls `visitor.operator()<Type>()` with the fastest row type that can represent `row`.
template <class Visitor>
[[gnu::always_inline]] inline void visit_row_type(const StridedRow& row, const Visitor& visitor) {
  if (!row.is_dense()) return visitor.template operator()<StridedRow>();
  if (row.dtype == DType::f32) return visitor.template operator()<DenseRow<DType::f32>>();
  if (row.dtype == DType::bf16) return visitor.template operator()<DenseRow<DType::bf16>>();
  visitor.template operator()<DenseRow<DType::f16>>();
}

/// Calls `body(i, count)` for each vector of `size` lanes. The count is a constant for all but the tail.
template <class Body>
[[gnu::always_inline]] inline void for_lanes(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, int64_t{kLanes});
  if (i < size) body(i, size - i);
}

/// Calls `visit(i, vector)` along a row.
template <class Visit>
[[gnu::always_inline]] inline void read_row(const StridedRow& row, const Visit& visit) {
  visit_row_type(row, [&]<class Typed>() {
    const Typed typed = row;
    for (int64_t i = 0; i < typed.size; i += kLanes) visit(i, typed.load(i));
  });
}

/// Sets each vector of a row to `value(i)`.
template <class Value>
[[gnu::always_inline]] inline void write_row(const StridedRow& row, const Value& value) {
  visit_row_type(row, [&]<class Typed>() {
    const Typed typed = row;
    for (int64_t i = 0; i < typed.size; i += kLanes) typed.store(i, value(i));
  });
}

/// Copies a short row.
[[gnu::always_inline]] inline void copy_bytes(std::byte* out, const std::byte* source, int64_t bytes) {
  int64_t i = 0;
  for (; i + int64_t{sizeof(Words)} <= bytes; i += sizeof(Words)) store(out + i, load<Words>(source + i));
  if (i < bytes) std::memcpy(out + i, source + i, bytes - i);
}

/// Copies a row, converting between float types. If the types are equal, every bit is kept.
void copy_row(const StridedRow& source, const StridedRow& out);

/// Σ a·b over the length of `a`.
float dot(const StridedRow& a, const StridedRow& b);

/// The row that starts this many elements into a tensor. An absent tensor has absent rows.
inline StridedRow row_at(const TensorView& tensor, int64_t offset) {
  if (!tensor) return {};
  return {tensor.address_at(offset), tensor.dtype, tensor.strides[tensor.rank - 1], tensor.width()};
}

/// The row under these leading indices.
inline StridedRow row_of(const TensorView& tensor, int64_t i = 0, int64_t j = 0, int64_t k = 0) {
  return row_at(tensor, i * tensor.strides[0] + j * tensor.strides[1] + k * tensor.strides[2]);
}

/// A row of a tensor that may be quantized.
struct QuantizedRow {
  StridedRow values;
  StridedRow scale;
  StridedRow offset;

  Floats load(int64_t i) const {
    const bool whole_bytes = values.dtype == DType::int8 && values.stride == 1 && i + kLanes <= values.size;
    Floats x = whole_bytes ? from_bytes(reinterpret_cast<const int8_t*>(values.data) + i) : values.load(i);
    if (offset) x += load_factor(offset, i);
    return scale ? x * load_factor(scale, i) : x;
  }

 private:
  static Floats load_factor(const StridedRow& row, int64_t i) {
    if (row.dtype != DType::f32 || i + kLanes > row.size || (row.stride != 0 && row.stride != 1)) return row.load(i);
    const auto* first = reinterpret_cast<const float*>(row.data);
    return row.stride == 0 ? splat(*first) : PLAIT_ISA::load(first + i);
  }
};

inline QuantizedRow quantized_row_of(const ops::Quantized& tensor, int64_t i = 0, int64_t j = 0, int64_t k = 0) {
  return {row_of(tensor.values, i, j, k), row_of(tensor.scale, i, j, k), row_of(tensor.offset, i, j, k)};
}

inline bool is_dense(const ops::Quantized& tensor) {
  return row_of(tensor.values).is_dense() && !tensor.scale && !tensor.offset;
}

/// y·scale + offset, with the rows of a `StaticQuant`. Either may be absent.
inline Floats requantize(Floats y, const StridedRow& scale, const StridedRow& offset, int64_t i) {
  if (scale) y *= scale.load(i);
  return offset ? y + offset.load(i) : y;
}

/// Steps through the indices of all axes of a shape but the last, in order.
class RowCursor {
 public:
  RowCursor(const TensorView& like, int64_t row) : like_(like) {
    for (int axis = like.rank - 2; axis >= 0; row /= like.shape[axis--]) index_[axis] = row % like.shape[axis];
  }

  int64_t operator[](int axis) const { return index_[axis]; }

  int64_t offset_in(const TensorView& tensor) const {
    int64_t offset = 0;
    for (int axis = 0; axis < like_.rank - 1; ++axis) offset += index_[axis] * tensor.strides[axis];
    return offset;
  }

  StridedRow operator()(const TensorView& tensor) const { return row_at(tensor, offset_in(tensor)); }

  /// How many rows are left before any but the innermost index changes, and the stride between those rows in a tensor.
  int64_t run() const { return like_.rank > 1 ? like_.shape[like_.rank - 2] - index_[like_.rank - 2] : 1; }
  int64_t run_stride(const TensorView& tensor) const { return like_.rank > 1 ? tensor.strides[like_.rank - 2] : 0; }

  /// Advances by at most `run()` rows.
  void advance(int64_t rows = 1) {
    if (like_.rank > 1) index_[like_.rank - 2] += rows - 1;
    for (int axis = like_.rank - 2; axis >= 0 && ++index_[axis] == like_.shape[axis]; --axis) index_[axis] = 0;
  }

 private:
  const TensorView& like_;
  std::array<int64_t, TensorView::kMaxRank> index_{};
};

inline void set_index(const TensorView& indices, int64_t i, int64_t j, int64_t value) {
  const int64_t offset = i * indices.strides[0] + j * indices.strides[1];
  if (indices.dtype == DType::int32) {
    static_cast<int32_t*>(indices.data)[offset] = static_cast<int32_t>(value);
  } else {
    static_cast<int64_t*>(indices.data)[offset] = value;
  }
}

}  // namespace plait::cpu::PLAIT_ISA
