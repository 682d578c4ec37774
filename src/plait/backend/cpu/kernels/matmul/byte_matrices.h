#pragma once

// Arm's i8mm multiplies two rows by two outputs over eight inputs, which is twice the work of a dot instruction. Its
// weights must be reordered, so it serves the chunks that are unpacked once for many rows. The sums are the same.

#include "plait/backend/cpu/kernels/matmul/integer_formats.h"

namespace plait::cpu::PLAIT_ISA {

#ifdef PLAIT_BYTE_MATRICES
constexpr bool kUnpacksAsMatrices = true;
#else
constexpr bool kUnpacksAsMatrices = false;
Ints multiply_byte_matrices(Ints sum, Words unsigned_rows, Words signed_rows);  // Is never called.
#endif

/// Vector `index` of a group that is laid out [two steps][two outputs], from `read(i)` of one laid out [step][half].
template <class Read>
[[gnu::always_inline]] inline Words matrix_of_weights(int index, const Read& read) {
  const int first = index / 4 * 4 + index / 2 % 2;
  return index % 2 == 0 ? interleave<0>(read(first), read(first + 2)) : interleave<1>(read(first), read(first + 2));
}

/// x[r]·levels[n] over one group, laid out [row][half]. An odd last row is paired with itself.
template <int kRows, int kGroup>
[[gnu::always_inline]] inline std::array<Ints, 2 * kRows> matrix_products(const InputGroup<kGroup>* x,
                                                                          const Words* weights) {
  constexpr int kRowPairs = (kRows + 1) / 2;
  using Doubles [[gnu::vector_size(sizeof(Words))]] = uint64_t;
  std::array<Ints, 4 * kRowPairs> sums{};  // [two rows][two outputs]
  unrolled<kGroup / 8>([&](int eight) {
    unrolled<kRowPairs>([&](int pair) {
      const auto sixteen_of = [&](int row) { return load<Doubles>(&x[std::min(row, kRows - 1)].bytes[eight / 2 * 4]); };
      const Doubles first = sixteen_of(2 * pair);
      const Doubles second = sixteen_of(2 * pair + 1);
      const auto rows = as<Words>(eight % 2 == 0 ? interleave<0>(first, second) : interleave<1>(first, second));
      unrolled<4>([&](int i) {
        sums[4 * pair + i] = force_register(multiply_byte_matrices(sums[4 * pair + i], weights[4 * eight + i], rows));
      });
    });
  });
  std::array<Ints, 2 * kRows> products;
  unrolled<2 * kRows>([&](int i) {
    const int row = i / 2;
    const auto first = as<Floats>(sums[row / 2 * 4 + i % 2 * 2]);
    const auto second = as<Floats>(sums[row / 2 * 4 + i % 2 * 2 + 1]);
    const Floats own = row % 2 == 0 ? deinterleave<0>(first, second) : deinterleave<1>(first, second);
    products[i] = as<Ints>(as<Words>(own) + x[row].start);
  });
  return products;
}

}  // namespace plait::cpu::PLAIT_ISA
