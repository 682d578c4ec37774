// Offsets from lengths.

#include <limits>
#include <type_traits>

#include "plait/backend/cpu/kernels/kernels.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// True only if no term is negative, and as many of the largest would still fit.
template <class Integer>
bool surely_fits(std::span<const Integer> terms) {
  using Bits = std::make_unsigned_t<Integer>;
  Bits bound = 0;
#pragma omp simd reduction(| : bound)
  for (size_t i = 0; i < terms.size(); ++i) bound |= terms[i];
  return bound <= std::numeric_limits<Integer>::max() / (terms.size() + 1);
}

template <class Integer>
void scan(std::span<const Integer> terms, Integer* sums) {
  Integer sum = 0;
#pragma omp simd reduction(inscan, + : sum)
  for (size_t i = 0; i < terms.size(); ++i) {
    sum += terms[i];
#pragma omp scan inclusive(sum)
    sums[i] = sum;
  }
}

template <class Integer>
bool sum_along_rows(const TensorView& x, const TensorView& out) {
  const int64_t count = x.shape[1];
  const int64_t stride = x.strides[1];
  for (int64_t row = 0; row < x.shape[0]; ++row) {
    const auto* terms = reinterpret_cast<const Integer*>(x.address(row));
    auto* sums = reinterpret_cast<Integer*>(out.address(row));
    sums[0] = 0;
    if (stride == 1 && surely_fits(std::span(terms, count))) {
      scan(std::span(terms, count), sums + 1);
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      if (__builtin_add_overflow(sums[i], terms[i * stride], &sums[i + 1])) return false;
    }
  }
  return true;
}

}  // namespace

bool running_sums(const TensorView& x, const TensorView& out) {
  return x.dtype == DType::int32 ? sum_along_rows<int32_t>(x, out) : sum_along_rows<int64_t>(x, out);
}

}  // namespace plait::cpu::PLAIT_ISA
