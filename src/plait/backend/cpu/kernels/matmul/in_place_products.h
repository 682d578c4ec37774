#pragma once

// Products of a few rows with a matrix that is read where its caller holds it. With so few rows, packing would take
// longer than reading the matrix does. Vectors run along the matrix's rows, whose length must be a multiple of kPanel.

#include "plait/backend/cpu/kernels/matmul/panels.h"
#include "plait/backend/cpu/kernels/strided_row.h"

namespace plait::cpu::PLAIT_ISA {

/// The most rows that these kernels take at once.
constexpr int kInPlaceRows = 4;

/// `kLanes` rows of a matrix, and as many to prefetch meanwhile.
struct RowBundle {
  std::array<const std::byte*, kLanes> rows;
  std::array<const std::byte*, kLanes> upcoming;
};

/// Calls `visitor.operator()<kDtype, kRows>()`.
template <class Visitor>
void visit_in_place_tile(DType dtype, int64_t rows, const Visitor& visitor) {
  const auto with_type = [&]<DType kDtype>() {
    switch (rows) {
      case 1: return visitor.template operator()<kDtype, 1>();
      case 2: return visitor.template operator()<kDtype, 2>();
      case 3: return visitor.template operator()<kDtype, 3>();
      default: return visitor.template operator()<kDtype, kInPlaceRows>();
    }
  };
  if (dtype == DType::f32) return with_type.template operator()<DType::f32>();
  if (dtype == DType::bf16) return with_type.template operator()<DType::bf16>();
  with_type.template operator()<DType::f16>();
}

/// Widens a row into the order in which `load_two` reads a row of type `beside`.
inline void arrange_row(const StridedRow& row, DType beside, float* out) {
  read_row(row, [&](int64_t i, Floats x) { store(out + i, x); });
  for (int64_t i = 0; beside == DType::bf16 && i < row.size; i += kPanel) {
    const Floats first = load(out + i);
    const Floats second = load(out + i + kLanes);
    store(out + i, deinterleave<0>(first, second));
    store(out + i + kLanes, deinterleave<1>(first, second));
  }
}

/// The reverse, in place.
inline void restore_row(float* row, int64_t width, DType beside) {
  for (int64_t i = 0; beside == DType::bf16 && i < width; i += kPanel) {
    const Floats even = load(row + i);
    const Floats odd = load(row + i + kLanes);
    store(row + i, interleave<0>(even, odd));
    store(row + i + kLanes, interleave<1>(even, odd));
  }
}

template <DType kDtype>
[[gnu::always_inline]] inline Pair<Floats> read_bundle(const RowBundle& bundle, int row, int64_t column) {
  return DenseRow<kDtype>::load_two(bundle.rows[row] + column * DenseRow<kDtype>::kBytes);
}

/// Prefetches the lines that start within a panel's width of some upcoming rows.
template <DType kDtype, int kCount>
[[gnu::always_inline]] inline void prefetch_bundle(const RowBundle& bundle, int first, int64_t column) {
  constexpr int64_t kBytes = DenseRow<kDtype>::kBytes;
  if (column * kBytes % kCacheLine != 0) return;
  unrolled<kCount>([&](int n) {
    unrolled<ceil_div(kPanel * kBytes, kCacheLine)>(
        [&](int line) { prefetch_line(bundle.upcoming[first + n] + column * kBytes + line * kCacheLine); });
  });
}

/// out[r][n] = x[r]·bundle[n], where x is [kRows][width], from `arrange_row`.
template <DType kDtype, int kRows>
[[gnu::noinline, gnu::flatten]] void dot_with_bundle(const float* x, int64_t width, const RowBundle& bundle, float* out,
                                                     int64_t out_stride) {
  constexpr int kTogether = kRows <= 2 || kRegisters == 32 ? 4 : 2;
  std::array<Square, kRows> terms;
  for (int first = 0; first < kLanes; first += kTogether) {
    std::array<Floats, kTogether * kRows> sums{};
    for (int64_t k = 0; k < width; k += kPanel) {
      prefetch_bundle<kDtype, kTogether>(bundle, first, k);
      unrolled<2>([&](int half) {
        std::array<Floats, kTogether> weights;
        unrolled<kTogether>([&](int n) { weights[n] = read_bundle<kDtype>(bundle, first + n, k)[half]; });
        unrolled<kRows>([&](int row) {
          const Floats input = force_register(load(x + row * width + k + half * kLanes));
          unrolled<kTogether>([&](int n) { sums[n * kRows + row] = fma(weights[n], input, sums[n * kRows + row]); });
        });
      });
    }
    unrolled<kTogether * kRows>([&](int i) { terms[i % kRows][first + i / kRows] = sums[i]; });
  }
  unrolled<kRows>([&](int row) { store(out + row * out_stride, reduce_each(terms[row], std::plus())); });
}

/// sums[r] += Σₙ weights[r][n]·bundle[n], in order of n. Each row of sums is as `arrange_row` would leave it.
template <DType kDtype, int kRows>
[[gnu::noinline, gnu::flatten]] void add_weighted_bundle(const float* weights, int64_t weights_stride,
                                                         const RowBundle& bundle, float* sums, int64_t sums_stride,
                                                         int64_t width) {
  for (int64_t column = 0; column < width; column += kPanel) {
    prefetch_bundle<kDtype, kLanes>(bundle, 0, column);
    std::array<Floats, 2 * kRows> held;
    const auto place = [&](int i) { return sums + i / 2 * sums_stride + column + i % 2 * kLanes; };
    unrolled<2 * kRows>([&](int i) { held[i] = load(place(i)); });
    const float* own = hide_address(weights);  // Hoisted out of the loop, the weights would only be spilled.
    unrolled<kLanes>([&](int n) {
      const Pair<Floats> row = read_bundle<kDtype>(bundle, n, column);
      unrolled<2 * kRows>([&](int i) { held[i] = fma(row[i % 2], splat(own[i / 2 * weights_stride + n]), held[i]); });
    });
    unrolled<2 * kRows>([&](int i) { store(place(i), held[i]); });
  }
}

}  // namespace plait::cpu::PLAIT_ISA
