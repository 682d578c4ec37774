// Quantizes one token to MXFP8 or int8.

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/strided_row.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

constexpr int kExponentShift = 23;

/// The power of two at or below the magnitude: 0 for subnormals, and infinity for NaN.
Floats binade_of(Floats x) { return as<Floats>(as<Words>(x) & 0x7F800000); }

/// The elements of OCP's MXFP8.
template <int kMantissaBits, int kBias, int kTopExponent, int kLargest>
struct Fp8 {
  /// The byte b of the scale 2^(b - 127) that maps a block's highest binade to the format's highest.
  static Words scale_of(Floats binade) {
    const Words exponent = as<Words>(binade) >> kExponentShift;
    return exponent == 255 ? exponent : exponent > kTopExponent ? exponent - kTopExponent : Words{};
  }

  /// Rounds to the nearest value, ties to even, and saturates.
  static Bytes encode(Floats x) {
    constexpr int kDropped = kExponentShift - kMantissaBits;
    constexpr uint32_t kLeastNormal = (128 - kBias) << kExponentShift;
    const Floats size = min(abs(x), splat(float{kLargest}));
    const Words binade = as<Words>(binade_of(max(size, as<Floats>(splat(kLeastNormal)))));
    // Adding a number whose last bit is worth one step of that binade rounds to whole steps, and leaves their count.
    const Words rounder = binade + (kDropped << kExponentShift);
    const Words steps = as<Words>(size + as<Floats>(rounder)) - rounder;
    return lowest_bytes((steps + ((binade - kLeastNormal) >> kDropped)) | (as<Words>(x) >> 24 & 0x80));
  }
};

/// Encodes `kLanes` blocks at a time, so that one vector holds all their scales.
template <class Format, class Typed>
void to_mx(const Typed x, std::byte* out, std::byte* scales) {
  constexpr int64_t kVectors = kMxBlock / kLanes;
  constexpr int64_t kRun = kLanes * kMxBlock;
  const auto encode_run = [&](int64_t first, int64_t count) __attribute__((always_inline)) {
    std::array<Floats, kMxBlock> values;
    Square binades;
    for (int64_t block = 0; block < kLanes; ++block) {
      Floats highest{};
#pragma GCC unroll 8
      for (int64_t v = block * kVectors; v < (block + 1) * kVectors; ++v) {
        values[v] = x.load(first + v * kLanes, count - v * kLanes);
        highest = max(highest, binade_of(values[v]));
      }
      binades[block] = highest;
    }
    const Words scale = Format::scale_of(reduce_each(binades, [](Floats a, Floats b) { return max(a, b); }));
    store_some(scales + first / kMxBlock, mx_scales(count), lowest_bytes(scale));
    const auto inverses = as<std::array<float, kLanes>>((254 - scale) << kExponentShift);
#pragma GCC unroll 4
    for (int64_t v = 0; v < kMxBlock; ++v) {
      store_some(out + first + v * kLanes, count - v * kLanes, Format::encode(values[v] * inverses[v / kVectors]));
    }
    if (!any(as<Ints>(scale) == 255)) return;
    for (int64_t block = 0; block < kLanes; ++block) {
      if (scale[block] == 255)
        std::memset(out + first + block * kMxBlock, 0, std::min(kMxBlock, count - block * kMxBlock));
    }
  };
  int64_t first = 0;
  for (; first + kRun <= x.size; first += kRun) encode_run(first, kRun);
  if (first < x.size) encode_run(first, x.size - first);
}

void to_int8(const QuantizeTokenArgs& args) {
  const StridedRow x = row_of(args.x);
  const StridedRow smooth = row_of(args.smooth);
  const StridedRow out = row_of(args.out);
  const auto smoothed = [&](int64_t i, Floats value) { return smooth ? value * smooth.load(i) : value; };
  AbsMax magnitude;
  if (!args.unscaled) read_row(x, [&](int64_t i, Floats value) { magnitude.add(smoothed(i, value)); });
  const float scale = args.unscaled ? 1 : magnitude.largest() / 127;
  store(args.scales, scale);
  read_row(x, [&](int64_t i, Floats value) {
    const Floats level = scale > 0 ? smoothed(i, value) / scale : Floats{};
    out.store(i, abs(level) <= kInfinity ? max(level, splat(-127.0F)) : Floats{});
  });
}

}  // namespace

void quantize_token(const QuantizeTokenArgs& args) {
  if (args.out.dtype == DType::int8) return to_int8(args);
  const StridedRow x = row_of(args.x);
  visit_row_type(x, [&]<class Typed>() {
    if (args.out.dtype == DType::e4m3) return to_mx<Fp8<3, 7, 8, 448>, Typed>(x, args.out.address(), args.scales);
    to_mx<Fp8<2, 15, 15, 57344>, Typed>(x, args.out.address(), args.scales);
  });
}

}  // namespace plait::cpu::PLAIT_ISA
