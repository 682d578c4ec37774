// Quantizes one token to MXFP8 or int8.

#include <bit>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/matmul/panels.h"
#include "plait/backend/cpu/kernels/strided_row.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

constexpr int kExponentShift = 23;
constexpr int kBf16MantissaBits = 7;

using BytePairs [[gnu::vector_size(2 * kLanes)]] = uint8_t;

/// The power of two at or below the magnitude: 0 for subnormals, and infinity for NaN.
Floats binade_of(Floats x) { return as<Floats>(as<Words>(x) & 0x7F800000); }

/// The elements of OCP's MXFP8.
template <int kMantissaBits, int kExponentBias, int kTopExponent, int kLargest>
struct Fp8 {
  static constexpr int kBias = kExponentBias;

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

  /// The same in each low byte, for bf16 numbers that are 0 or become normal. Taking `base` from a magnitude's bits
  /// scales it, and gives its exponent this format's bias.
  static Shorts encode_normal(Shorts bits, Shorts base) {
    constexpr int kDropped = kBf16MantissaBits - kMantissaBits;
    constexpr uint16_t kBelowHalf = (1 << (kDropped - 1)) - 1;
    constexpr auto kTop =
        static_cast<int16_t>((std::bit_cast<int32_t>(float{kLargest}) >> 16) - ((127 - kBias) << kBf16MantissaBits));
    const auto scaled = as<SignedShorts>((bits & 0x7FFF) - base);
    const SignedShorts positive = scaled > 0 ? scaled : SignedShorts{};
    const auto size = as<Shorts>(positive < kTop ? positive : kTop - SignedShorts{});
    return (size + kBelowHalf + (size >> kDropped & 1)) >> kDropped | (bits >> 8 & 0x80);
  }
};

/// Encodes `kLanes` blocks of bf16 in 16-bit arithmetic, which takes half the instructions. Returns false, having
/// written rubbish, if any element needs more care: one that is not finite, or would become subnormal.
template <class Format>
[[gnu::always_inline]] inline bool try_bf16_to_mx(const std::byte* x, std::byte* out, std::byte* scales) {
  constexpr int kVectors = kMxBlock / (2 * kLanes);
  const auto bits_of = [&](int block, int v) { return load<Shorts>(x + (block * kVectors + v) * sizeof(Shorts)); };
  Square binades;
  unrolled<kLanes>([&](int block) {
    Shorts highest{};
    unrolled<kVectors>([&](int v) {
      const Shorts exponents = bits_of(block, v) & 0x7F80;
      highest = exponents > highest ? exponents : highest;
    });
    binades[block] = max(low_bf16(as<Words>(highest)), high_bf16(as<Words>(highest)));
  });
  const auto scale = as<Ints>(Format::scale_of(reduce_each(binades, [](Floats a, Floats b) { return max(a, b); })));
  if (any((scale < Format::kBias) | (scale == 255))) return false;
  store(scales, lowest_bytes(as<Words>(scale)));
  const auto bases =
      as<std::array<uint32_t, kLanes>>(as<Words>(scale - Format::kBias) * (0x10001 << kBf16MantissaBits));
  SignedShorts least = INT16_MAX - SignedShorts{};
  unrolled<kLanes>([&](int block) {
    const auto base = as<Shorts>(splat(bases[block]));
    unrolled<kVectors>([&](int v) {
      const Shorts bits = bits_of(block, v);
      const auto margin = as<SignedShorts>(((bits - 1) & 0x7FFF) - base);  // A zero wraps around to the largest.
      least = margin < least ? margin : least;
      store(out + (block * kVectors + v) * sizeof(BytePairs), convert<BytePairs>(Format::encode_normal(bits, base)));
    });
  });
  constexpr int16_t kLeastNormalMargin = (1 << kBf16MantissaBits) - 1;
  return !any(as<Words>(least < kLeastNormalMargin) != 0);
}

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
  for (; first + kRun <= x.size; first += kRun) {
    if constexpr (std::is_same_v<Typed, DenseRow<DType::bf16>>) {
      if (try_bf16_to_mx<Format>(x.data + first * x.kBytes, out + first, scales + first / kMxBlock)) continue;
    }
    encode_run(first, kRun);
  }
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
