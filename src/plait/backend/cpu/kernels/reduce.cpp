// The arithmetic of reducing collectives.

#include <type_traits>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/simd/vector.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// Elements that are computed as they are stored, `kCount` at a time.
template <class T, int kCount = sizeof(Floats) / sizeof(T)>
struct NativeElements {
  using Element = T;
  using Vector [[gnu::vector_size(kCount * sizeof(T))]] = T;
  using OneElement = NativeElements<T, 1>;
  static constexpr int64_t kBytes = kCount * sizeof(T);

  static Vector read(const std::byte* source) { return load<Vector>(source); }
  static void write(std::byte* out, Vector x) { store(out, x); }
};

/// 16-bit floats, computed in f32.
template <DType kType, int kCount = kLanes>
struct HalfElements {
  using Element = float;
  using OneElement = HalfElements<kType, 1>;
  static constexpr int64_t kBytes = 2 * kCount;

  static Floats read(const std::byte* source) { return load_as_floats(source, kType, kCount); }
  // Not to_bf16, which flushes subnormals on some CPUs.
  static void write(std::byte* out, Floats x) {
    store_some(out, kCount, kType == DType::f16 ? to_f16(x) : upper_halves(round_to_bf16(x)));
  }
};

/// Reduces from byte `at` on, `kVectors` vectors at a time while that many remain. Returns the first byte that is left.
template <class Format, int kVectors, class Op>
[[gnu::always_inline]] inline int64_t fold(const CombineArgs args, int64_t at, int64_t end, Op op) {
  using Element = typename Format::Element;
  for (; at + kVectors * Format::kBytes <= end; at += kVectors * Format::kBytes) {
    decltype(Format::read(nullptr)) totals[kVectors];
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) totals[i] = Format::read(args.sources[0] + at + i * Format::kBytes);
    for (const std::byte* source : args.sources.subspan(1)) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) totals[i] = op(totals[i], Format::read(source + at + i * Format::kBytes));
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (std::is_floating_point_v<Element>) {
        if (args.divisor != 1) totals[i] /= static_cast<Element>(args.divisor);
      }
      Format::write(args.out + at + i * Format::kBytes, totals[i]);
    }
  }
  return at;
}

template <class Format, class Op>
[[gnu::noinline]] void fold(const CombineArgs& args, Op op) {
  using OneElement = typename Format::OneElement;
  const int64_t end = args.count * OneElement::kBytes;
  fold<OneElement, 1>(args, fold<Format, 1>(args, fold<Format, 4>(args, 0, end, op), end, op), end, op);
}

constexpr auto kSum = [](auto a, auto b) { return a + b; };
constexpr auto kProduct = [](auto a, auto b) { return a * b; };
// NOLINTBEGIN(misc-redundant-expression): only NaN differs from itself.
constexpr auto kMax = [](auto a, auto b) { return (a > b) | (a != a) ? a : b; };
constexpr auto kMin = [](auto a, auto b) { return (a < b) | (a != a) ? a : b; };
// NOLINTEND(misc-redundant-expression)
constexpr auto kAnd = [](auto a, auto b) { return a & b; };
constexpr auto kOr = [](auto a, auto b) { return a | b; };
constexpr auto kXor = [](auto a, auto b) { return a ^ b; };

template <class Format>
void combine_floats(const CombineArgs& args) {
  switch (args.op) {
    case ReduceOp::prod: return fold<Format>(args, kProduct);
    case ReduceOp::max: return fold<Format>(args, kMax);
    case ReduceOp::min: return fold<Format>(args, kMin);
    default: return fold<Format>(args, kSum);
  }
}

template <class T>
void combine_integers(const CombineArgs& args) {
  using Wrapping = NativeElements<std::make_unsigned_t<T>>;
  switch (args.op) {
    case ReduceOp::prod: return fold<Wrapping>(args, kProduct);
    case ReduceOp::max: return fold<NativeElements<T>>(args, kMax);
    case ReduceOp::min: return fold<NativeElements<T>>(args, kMin);
    case ReduceOp::band: return fold<Wrapping>(args, kAnd);
    case ReduceOp::bor: return fold<Wrapping>(args, kOr);
    case ReduceOp::bxor: return fold<Wrapping>(args, kXor);
    default: fold<Wrapping>(args, kSum);
  }
  for (int64_t i = 0; args.divisor != 1 && i < args.count; ++i) {
    std::byte* element = args.out + i * sizeof(T);
    store(element, static_cast<T>(load<T>(element) / args.divisor));
  }
}

void combine_booleans(CombineArgs args) {
  if (args.op == ReduceOp::sum) args.op = ReduceOp::max;
  combine_integers<uint8_t>(args);
}

}  // namespace

void combine(const CombineArgs& args) {
  switch (args.dtype) {
    case DType::f32: return combine_floats<NativeElements<float>>(args);
    case DType::f64: return combine_floats<NativeElements<double>>(args);
    case DType::bf16: return combine_floats<HalfElements<DType::bf16>>(args);
    case DType::f16: return combine_floats<HalfElements<DType::f16>>(args);
    case DType::int8: return combine_integers<int8_t>(args);
    case DType::int16: return combine_integers<int16_t>(args);
    case DType::int32: return combine_integers<int32_t>(args);
    case DType::int64: return combine_integers<int64_t>(args);
    case DType::uint8: return combine_integers<uint8_t>(args);
    case DType::uint16: return combine_integers<uint16_t>(args);
    case DType::uint32: return combine_integers<uint32_t>(args);
    case DType::uint64: return combine_integers<uint64_t>(args);
    default: return combine_booleans(args);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
