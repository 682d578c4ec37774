#include <cmath>

#include "plait/backend/cuda/kernels/exchange/rows.h"
#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/vector_view.h"
#include "plait/backend/token_operands.h"

namespace plait::cuda {
namespace {

/// A matrix as bytes.
struct ByteRows {
  explicit ByteRows(const TensorView& matrix)
      : data(static_cast<uint8_t*>(matrix.data)), stride(matrix.strides[0] * bit_width(matrix.dtype) / 8) {}

  bool is_aligned(int64_t bytes) const { return (reinterpret_cast<uintptr_t>(data) | stride) % bytes == 0; }
  PLAIT_DEVICE uint8_t* operator[](int64_t row) const { return data + row * stride; }

  uint8_t* data;
  int64_t stride;
};

/// The rows to quantize, which a thread reads and writes a vector at a time.
struct TokenVectors {
  explicit TokenVectors(const QuantizeRowsArgs& args)
      : x(args.x),
        rows(args.rows),
        out(args.out),
        is_aligned(x.width % kVectorSize == 0 && out.is_aligned(kVectorSize)) {}

  PLAIT_DEVICE FloatVector load(int64_t row, int64_t first) const {
    return x.load(first, rows != nullptr ? rows[row] : row);
  }

  /// Stores the low byte of `encode(value)` for each value.
  template <class Encode>
  PLAIT_DEVICE void store(int64_t row, int64_t first, const FloatVector& values, const Encode& encode) const {
    uint64_t bytes = 0;
    PLAIT_UNROLL
    for (int i = 0; i < kVectorSize; ++i) bytes |= uint64_t{static_cast<uint8_t>(encode(values[i]))} << 8 * i;
    if (is_aligned && first < x.width) {
      *reinterpret_cast<uint64_t*>(out[row] + first) = bytes;
      return;
    }
    for (int i = 0; i < kVectorSize && first + i < x.width; ++i) out[row][first + i] = bytes >> 8 * i;
  }

  VectorView x;
  const int32_t* rows;
  ByteRows out;
  bool is_aligned;  // Of `out`.
};

constexpr int kFloatExponentShift = 23;
constexpr uint32_t kInfinityBits = 0x7F800000;

/// The bits of the largest magnitude. As integers they order as the numbers do, with NaN above infinity.
PLAIT_DEVICE uint32_t largest_magnitude_bits(const FloatVector& values) {
  uint32_t largest = 0;
  PLAIT_UNROLL
  for (int i = 0; i < kVectorSize; ++i) largest = Max()(largest, bits_of(fabsf(values[i])));
  return largest;
}

/// The elements of OCP's MXFP8.
struct MxElements {
  /// The byte b of the scale 2^(b - 127) that maps a block's highest binade to the format's highest.
  PLAIT_DEVICE uint32_t scale_of(uint32_t magnitude_bits) const {
    const uint32_t exponent = magnitude_bits >> kFloatExponentShift;
    return exponent == 255 ? exponent : exponent > top_exponent ? exponent - top_exponent : 0;
  }

  /// Rounds to the nearest value, ties to even, and saturates. sm_80 has no instruction for it.
  PLAIT_DEVICE uint32_t encode(float value) const {
    const float size = fminf(fabsf(value), largest);
    const uint32_t least_normal = (128 - bias) << kFloatExponentShift;
    const uint32_t binade = Max()(bits_of(size), least_normal) & kInfinityBits;
    const uint32_t dropped = kFloatExponentShift - mantissa_bits;
    // Adding a number whose last bit is worth one step of that binade rounds to whole steps, and leaves their count.
    const uint32_t rounder = binade + (dropped << kFloatExponentShift);
    const uint32_t steps = bits_of(size + float_of(rounder)) - rounder;
    return (steps + ((binade - least_normal) >> dropped)) | (bits_of(value) >> 24 & 0x80);
  }

  uint32_t mantissa_bits;
  uint32_t bias;
  uint32_t top_exponent;
  float largest;
};

/// A block for each row. Neighbouring lanes share a scale.
struct QuantizeMxKernel {
  static constexpr int kThreads = 256;
  static constexpr int kLanesOfScale = kMxBlock / kVectorSize;

  PLAIT_DEVICE void operator()() const {
    const int64_t row = block_index();
    for (int64_t start = 0; start < tokens.x.width; start += kThreads * kVectorSize) {
      const int64_t first = start + thread_index() * kVectorSize;
      const FloatVector values = tokens.load(row, first);
      uint32_t largest = largest_magnitude_bits(values);
      PLAIT_UNROLL
      for (int lanes = 1; lanes < kLanesOfScale; lanes *= 2) largest = Max()(largest, shuffle_xor(largest, lanes));
      const uint32_t scale = format.scale_of(largest);
      if (first % kMxBlock == 0 && first / kMxBlock < mx_scales(tokens.x.width)) scales[row][first / kMxBlock] = scale;
      const float inverse = float_of((254 - scale) << kFloatExponentShift);
      tokens.store(row, first, values, [&](float value) { return scale == 255 ? 0 : format.encode(value * inverse); });
    }
  }

  TokenVectors tokens;
  ByteRows scales;
  MxElements format;
};

/// A block for each row, which it reads twice.
struct QuantizeInt8Kernel {
  static constexpr int kThreads = 256;

  PLAIT_DEVICE FloatVector smoothed(int64_t first) const {
    FloatVector values = tokens.load(block_index(), first);
    PLAIT_UNROLL
    for (int i = 0; i < kVectorSize; ++i) {
      if (smooth && first + i < tokens.x.width) values[i] *= smooth(smooth_rows[block_index()], first + i).as<float>();
    }
    return values;
  }

  PLAIT_DEVICE void operator()() const {
    const int64_t own = thread_index() * kVectorSize;
    uint32_t largest = 0;
    for (int64_t first = own; !unscaled && first < tokens.x.width; first += kThreads * kVectorSize)
      largest = Max()(largest, largest_magnitude_bits(smoothed(first)));
    largest = block_reduce<kThreads>(largest, Max());
    const float scale = unscaled ? 1 : largest < kInfinityBits ? float_of(largest) / 127 : NAN;
    if (own == 0) *reinterpret_cast<float*>(scales[block_index()]) = scale;
    for (int64_t first = own; first < tokens.x.width; first += kThreads * kVectorSize) {
      tokens.store(block_index(), first, smoothed(first), [&](float value) {
        const float level = scale > 0 ? value / scale : 0;
        return std::isnan(level) ? 0 : static_cast<int>(rintf(fminf(fmaxf(level, -127), 127)));
      });
    }
  }

  TokenVectors tokens;
  ByteRows scales;
  View smooth;
  const int32_t* smooth_rows;
  bool unscaled;
};

}  // namespace

void gather_tokens(const GatherTokensArgs& args) {
  const ByteRows x(args.x);
  const ByteRows out(args.out);
  const int32_t* rows = args.rows;
  const int64_t bytes = args.out.width() * bit_width(args.out.dtype) / 8;
  constexpr int64_t kQuad = sizeof(Quad);
  const bool in_quads = bytes % kQuad == 0 && x.is_aligned(kQuad) && out.is_aligned(kQuad);
  for_elements(args.out.shape[0], in_quads ? bytes / kQuad : bytes, [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    if (in_quads) return store_quad(out[row] + i * kQuad, load_quad(x[rows[row]] + i * kQuad));
    out[row][i] = x[rows[row]][i];
  });
}

void quantize_rows(const QuantizeRowsArgs& args) {
  const int64_t rows = args.out.shape[0];
  const TokenVectors tokens(args);
  const ByteRows scales(args.scales);
  if (args.out.dtype == DType::int8)
    return launch(rows, QuantizeInt8Kernel{tokens, scales, args.smooth, args.smooth_rows, args.unscaled});
  const MxElements format = args.out.dtype == DType::e4m3 ? MxElements{3, 7, 8, 448} : MxElements{2, 15, 15, 57344};
  launch(rows, QuantizeMxKernel{tokens, scales, format});
}

}  // namespace plait::cuda
