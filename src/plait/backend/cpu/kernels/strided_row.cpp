#include "plait/backend/cpu/kernels/strided_row.h"

#include <algorithm>

namespace plait::cpu::PLAIT_ISA {
namespace {

/// `count` elements that lie `stride` apart.
template <class Vector>
Vector gather(const std::byte* first, int64_t stride, int64_t count) {
  if (stride == 1) return load_some<Vector>(first, count);
  Vector vector{};
  auto element = vector[0];
  if (stride == 0) {
    std::memcpy(&element, first, sizeof element);
    if (count >= kLanes) return element - vector;
  }
  for (int64_t lane = 0; lane < std::min<int64_t>(count, kLanes); ++lane) {
    std::memcpy(&element, first + lane * stride * int64_t{sizeof element}, sizeof element);
    vector[lane] = element;
  }
  return vector;
}

template <class Vector>
void scatter(std::byte* first, int64_t stride, int64_t count, Vector vector) {
  if (stride == 1) return store_some(first, count, vector);
  for (int64_t lane = 0; lane < std::min<int64_t>(count, kLanes); ++lane) {
    const auto element = vector[lane];
    std::memcpy(first + lane * stride * int64_t{sizeof element}, &element, sizeof element);
  }
}

Floats from_nibbles(const std::byte* first, int64_t count) {
  const auto bytes = load_some<Bytes>(first, std::min<int64_t>(count, kLanes) / 2);
  const auto both = convert<Ints>(from_bytes(reinterpret_cast<const int8_t*>(&bytes)));
  return convert<Floats>(interleave<0>(as<Ints>(as<Words>(both) << 28) >> 28, both >> 4));
}

void store_nibbles(std::byte* first, int64_t count, Floats x) {
  const auto nibble = [](Floats levels) { return convert<Ints>(to_level(levels, 7)) & 15; };
  const Ints both = nibble(deinterleave<0>(x, x)) | nibble(deinterleave<1>(x, x)) << 4;
  store_some(first, std::min<int64_t>(count, kLanes) / 2, convert<Bytes>(both));
}

}  // namespace

Floats StridedRow::load(int64_t i) const {
  const int64_t count = size - i;
  if (count <= 0) return Floats{};
  const std::byte* first = data + i * stride * bit_width(dtype) / 8;
  switch (dtype) {
    case DType::f32: return gather<Floats>(first, stride, count);
    case DType::bf16: return from_bf16(gather<Halves>(first, stride, count));
    case DType::f16: return from_f16(gather<Halves>(first, stride, count));
    case DType::int32: return convert<Floats>(gather<Ints>(first, stride, count));
    case DType::int4: return from_nibbles(first, count);
    default: {
      const auto bytes = gather<Bytes>(first, stride, count);
      return from_bytes(reinterpret_cast<const int8_t*>(&bytes));
    }
  }
}

void StridedRow::store(int64_t i, Floats x) const {
  const int64_t count = size - i;
  if (count <= 0) return;
  std::byte* first = data + i * stride * bit_width(dtype) / 8;
  switch (dtype) {
    case DType::bf16: return scatter(first, stride, count, to_bf16(x));
    case DType::f16: return scatter(first, stride, count, to_f16(x));
    case DType::int8: return scatter(first, stride, count, lowest_bytes(as<Words>(convert<Ints>(to_level(x)))));
    case DType::int4: return store_nibbles(first, count, x);
    default: return scatter(first, stride, count, x);
  }
}

void copy_row(const StridedRow& source, const StridedRow& out) {
  const int64_t bytes = bit_width(source.dtype) / 8;
  if (source.dtype != out.dtype) {
    read_row(source, [&](int64_t i, Floats x) { out.store(i, x); });
  } else if (source.stride == 1 && out.stride == 1) {
    std::copy_n(source.data, source.size * bytes, out.data);
  } else {
    for (int64_t i = 0; i < source.size; ++i) std::copy_n(source.slice(i, 1).data, bytes, out.slice(i, 1).data);
  }
}

float dot(const StridedRow& a, const StridedRow& b) {
  Floats sum{};
  visit_row_type(a.dtype == b.dtype && b.is_dense() ? a : StridedRow{.stride = 0}, [&]<class Typed>() {
    for (int64_t i = 0; i < a.size; i += kLanes) sum = fma(Typed(a).load(i), Typed(b).load(i), sum);
  });
  return sum_lanes(sum);
}

void StridedRow::fill(float value) const {
  write_row(*this, [&](int64_t) { return splat(value); });
}

}  // namespace plait::cpu::PLAIT_ISA
