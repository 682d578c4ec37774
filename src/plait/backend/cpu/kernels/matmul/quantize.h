#pragma once

// Quantises weights and activations. Each lane works on a block of its own, so nothing crosses lanes.

#include <span>

#include "plait/backend/cpu/kernels/matmul/integer_panels.h"
#include "plait/backend/quantizing_rules.h"

namespace plait::cpu::PLAIT_ISA {

/// Quantises up to a chunk of weights. The format is int8, int4, or one of `evenly_spaced_weights`.
void quantize_weights(const IntegerPanels& panels, std::span<const DenseBlock> blocks, LooseChunk& out);

/// Quantises some columns of `x` for a product with `panels`, as InputGroups laid out [group][row].
void quantize_inputs(const IntegerPanels& panels, const TensorView& x, Interval columns, std::byte* out);

/// The smallest scale that fits `x` in bytes and keeps the norm of each half, as integer_formats.h defines them, within
/// `largest_norm` after rounding. With `bounds_pairs`, the sum of each pair fits too. NaN if a value is not finite.
template <size_t kGroup>
[[gnu::always_inline]] inline Floats byte_scale(const std::array<Floats, kGroup>& x, float largest_norm,
                                                bool bounds_pairs) {
  Pair<Floats> peaks{};
  Pair<Floats> pair_peaks{};
  Pair<Floats> squares{};
  unrolled<kGroup / 2>([&](int pair) {
    const Floats a = x[2 * pair];
    const Floats b = x[2 * pair + 1];
    peaks[pair % 2] = max(peaks[pair % 2], max(abs(a), abs(b)));
    pair_peaks[pair % 2] = max(pair_peaks[pair % 2], abs(a + b));
    squares[pair % 2] += fma(a, a, b * b);
  });
  Floats peak = max(peaks[0], peaks[1]);
  if (bounds_pairs) peak = max(peak, max(pair_peaks[0], pair_peaks[1]));
  constexpr float kRounding = 2;  // The most that rounding 16 values adds to their norm.
  const Floats scale = max(peak / 127.0F, sqrt(max(squares[0], squares[1])) / (largest_norm - kRounding));
  return scale + kSmallestScale + 0.0F * (squares[0] + squares[1]);
}

/// The four inputs of a step, a byte each. `element(k)` has the element of input k in its low bits.
template <class Element>
[[gnu::always_inline]] inline Words step_bytes(int step, const Element& element) {
  Words bytes{};
  unrolled<4>([&](int byte) { bytes |= (element(4 * step + byte) & 0xFF) << 8 * byte; });
  return bytes;
}

}  // namespace plait::cpu::PLAIT_ISA
