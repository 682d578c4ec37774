// Pooling, initialisation and fused optimizers of embedding tables. None uses FMA, so a table holds the same bits on
// every instruction set, except that the order of row-wise Adagrad's mean differs.

#include <cmath>

#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/simd/vector.h"
#include "plait/backend/update_formulas.h"
#include "plait/core/buffer.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
/// Prefetching this many rows ahead hides the latency of memory.
constexpr int64_t kRowsAhead = 32;

/// How much of a row is prefetched. The CPU's own prefetcher fetches the rest.
constexpr int64_t kPrefetchedFloats = 8 * kLineFloats;
constexpr int64_t kRowsPerBurst = 16;

/// Prefetches the first line of each of a burst of rows. In a large table nearly every row misses the TLB, and the CPU
/// overlaps page walks only if their instructions are close together.
[[gnu::always_inline]] inline void prefetch_pages(RowMatrix<const float> rows, std::span<const uint32_t> members,
                                                  int64_t first) {
  for (int64_t i = first; i < std::min(first + kRowsPerBurst, std::ssize(members)); ++i)
    prefetch_line(rows[members[i]]);
}

[[gnu::always_inline]] inline void prefetch_row(const float* row, int64_t width) {
  for (int64_t column = 0; column < std::min(width, kPrefetchedFloats); column += kLineFloats)
    prefetch_line(row + column);
}

/// Sums `kVectors` vectors of a bag's columns in registers. The vector may be partial only if `kVectors` is 1.
/// `kScattered` says that the rows may lie on many pages.
template <int kVectors, bool kWeighted, bool kScattered, class Take>
[[gnu::always_inline]] inline void sum_columns(const BagSums& bags, int64_t bag, int64_t column, int64_t width,
                                               const Take& take) {
  const int64_t lanes = kVectors > 1 ? kLanes : width - column;
  const int64_t last = int64_t{bags.starts.back()} - 1;
  const RowMatrix<const float> columns{bags.rows.data + column, bags.rows.stride};
  std::array<Floats, kVectors> sums{};
  for (int64_t j = bags.starts[bag], end = bags.starts[bag + 1]; j < end; ++j) {
    if (kScattered && column == 0 && j % kRowsPerBurst == 0)
      prefetch_pages(bags.rows, {bags.members, bags.starts.back()}, j + kRowsAhead + kRowsPerBurst);
    const float* ahead = columns[bags.members[std::min(j + kRowsAhead, last)]];
    const float* row = columns[bags.members[j]];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      if (v * kLanes % kLineFloats == 0) prefetch_line(ahead + v * kLanes);
      const Floats x = load_some(row + v * kLanes, lanes);
      sums[v] += kWeighted ? x * bags.weights[j] : x;
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) take(column + v * kLanes, lanes, sums[v] * bags.scale);
}

/// Calls `take(column, lanes, sum)` for each vector of a bag.
template <bool kWeighted, bool kScattered, class Take>
[[gnu::always_inline]] inline void sum_bag(const BagSums& bags, int64_t bag, int64_t width, const Take& take) {
  int64_t column = 0;
  for (; width - column >= 8 * kLanes; column += 8 * kLanes)
    sum_columns<8, kWeighted, kScattered>(bags, bag, column, width, take);
  for (; width - column >= 4 * kLanes; column += 4 * kLanes)
    sum_columns<4, kWeighted, kScattered>(bags, bag, column, width, take);
  for (; column < width; column += kLanes) sum_columns<1, kWeighted, kScattered>(bags, bag, column, width, take);
}

template <bool kWeighted>
bool sum_all_bags(const SumBagsArgs args) {
  Floats nan_check{};
  for (int64_t bag = 0; bag + 1 < std::ssize(args.bags.starts); ++bag) {
    sum_bag<kWeighted, true>(args.bags, bag, args.width,
                             [&, out = args.out[bag]](int64_t column, int64_t lanes, Floats sum) {
                               if (args.adds) sum += load_some(out + column, lanes);
                               nan_check += sum * 0.0F;
                               store_some(out + column, lanes, sum);
                             });
  }
  return sum_lanes(nan_check) == 0;
}

template <bool kWeighted>
[[gnu::noinline]] void sum_one_bag(const BagSums& bags, int64_t bag, int64_t width, float* out) {
  sum_bag<kWeighted, false>(bags, bag, width,
                            [=](int64_t column, int64_t lanes, Floats sum) { store_some(out + column, lanes, sum); });
}

/// The highest power's coefficient comes first.
template <class... Rest>
[[gnu::always_inline]] inline Floats horner(Floats x, float first, Rest... rest) {
  Floats sum = splat(first);
  ((sum = sum * x + rest), ...);
  return sum;
}

/// ln x = e·ln 2 + 2·atanh((m - 1) / (m + 1)), where x = m·2ᵉ and m is within √2 of 1.
Floats logarithm(Floats x) {
  const Ints exponent = (as<Ints>(x) - 0x3F3504F3) >> 23;
  const auto m = as<Floats>(as<Words>(x) - (as<Words>(exponent) << 23));
  const Floats t = (m - 1.0F) / (m + 1.0F);
  return convert<Floats>(exponent) * 0.69314718F + t * horner(t * t, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F);
}

/// √2·erf⁻¹(x), by Giles' approximation (2010): a standard normal draw, for x uniform in (-1, 1).
Floats normal_quantile(Floats x) {
  const Floats w = -logarithm((1.0F - x) * (1.0F + x));
  Floats p = horner(w - 2.5F, 2.81022636e-08F, 3.43273939e-07F, -3.5233877e-06F, -4.39150654e-06F, 0.00021858087F,
                    -0.00125372503F, -0.00417768164F, 0.246640727F, 1.50140941F);
  if (any(w >= 5.0F)) {
    const Floats tail = horner(sqrt(w) - 3.0F, -0.000200214257F, 0.000100950558F, 0.00134934322F, -0.00367342844F,
                               0.00573950773F, -0.0076224613F, 0.00943887047F, 1.00167406F, 2.83297682F);
    p = w >= 5.0F ? tail : p;
  }
  return p * x * 1.41421356F;
}

/// Odd multiples of 2⁻²⁴ in (-1, 1).
Floats uniform_draws(uint64_t seed, int64_t first_column) {
  Words bits =
      (as<Words>(lane_numbers()) + static_cast<uint32_t>(first_column)) * 0x9E3779B9 + static_cast<uint32_t>(seed);
  bits = (bits ^ bits >> 16) * 0x7FEB352D + static_cast<uint32_t>(seed >> 32);
  bits = (bits ^ bits >> 15) * 0x846CA68B;
  return convert<Floats>(as<Ints>(bits ^ bits >> 16) >> 7 | 1) * 0x1p-24F;
}

/// Up to one vector of columns of an embedding row or of its optimizer state.
struct RowSegment {
  operator Floats() const { return load_some(address, lanes); }
  void set(Floats x) const { store_some(address, lanes, x); }

  float* address;
  int64_t lanes;
};

/// Calls `update(w, state, g, prefetch)` with each row's addresses. The update calls `prefetch(column)` for each of its
/// vectors, so that later rows are fetched during the arithmetic and not between rows.
template <class Update>
void for_each_row(const UpdateRowsArgs args, const Update& update) {
  constexpr size_t kUpdatesAhead = kRowsAhead / 4;  // Each update prefetches both a row and its state.
  const bool sums = !args.bags.starts.empty();
  const auto sum = args.bags.weights != nullptr ? sum_one_bag<true> : sum_one_bag<false>;
  thread_local Buffer scratch;
  auto* summed = ensure_capacity<float>(scratch, args.width);
  const int64_t moments = args.state.stride / args.width;
  for (size_t i = 0; i < args.slots.size(); ++i) {
    if (i % kRowsPerBurst == 0) {
      prefetch_pages(args.values, args.slots, i + kUpdatesAhead + kRowsPerBurst);
      prefetch_pages(args.state, args.slots, i + kUpdatesAhead + kRowsPerBurst);
    }
    const uint32_t ahead = args.slots[std::min(i + kUpdatesAhead, args.slots.size() - 1)];
    const auto prefetch = [=, row = args.values[ahead], state = args.state[ahead], width = args.width](int64_t column) {
      if (column % kLineFloats != 0 || column >= kPrefetchedFloats) return;
      prefetch_line(row + column);
      if (moments > 0) prefetch_line(state + column);
      if (moments > 1) prefetch_line(state + width + column);
    };
    if (sums) sum(args.bags, i, args.width, summed);
    update(args.values[args.slots[i]], args.state[args.slots[i]], sums ? summed : args.gradients[i], prefetch);
  }
}

template <UpdateRule::Kind kKind>
void update_elements(const UpdateRowsArgs& args) {
  const auto root = [](Floats x) { return sqrt(x); };
  for_each_row(args, [root, rule = args.rule, width = args.width, scale = args.scale](
                         float* row, float* state, const float* gradient, auto prefetch) {
    for (int64_t column = 0; column < width; column += kLanes) {
      prefetch(column);
      const int64_t lanes = width - column;
      const RowSegment w{row + column, lanes};
      const auto moment = [=](int which) { return RowSegment{state + which * width + column, lanes}; };
      w.set(updated_weight<kKind>(rule, Floats(w), load_some(gradient + column, lanes) * scale, moment, root));
    }
  });
}

void update_rowwise(const UpdateRowsArgs& args) {
  for_each_row(args, [rule = args.rule, width = args.width, scale = args.scale](float* row, float* sum,
                                                                                const float* gradient, auto prefetch) {
    const auto g = [&](int64_t column) {
      return load_some(gradient + column, width - column) * scale +
             rule.decay * load_some(row + column, width - column);
    };
    Floats squares{};
    for (int64_t column = 0; column < width; column += kLanes) squares += g(column) * g(column);
    *sum += sum_lanes(squares) / static_cast<float>(width);
    const float rate = rule.lr / (std::sqrt(*sum) + rule.eps);
    for (int64_t column = 0; column < width; column += kLanes) {
      prefetch(column);
      const RowSegment w{row + column, width - column};
      w.set(Floats(w) * rule.retention - rate * g(column));
    }
  });
}

}  // namespace

bool sum_bags(const SumBagsArgs& args) {
  return args.bags.weights != nullptr ? sum_all_bags<true>(args) : sum_all_bags<false>(args);
}

float largest_magnitude(std::span<const float> values) {
  AbsMax magnitude;
  for (int64_t i = 0; i < std::ssize(values); i += kLanes) magnitude.add(load_some(&values[i], std::ssize(values) - i));
  return magnitude.largest();
}

void copy_rows(const CopyRowsArgs& args) {
  const auto [rows, width, members, out] = args;
  for (size_t i = 0; i < members.size(); ++i) {
    if (i % kRowsPerBurst == 0) prefetch_pages(rows, members, i + kRowsAhead + kRowsPerBurst);
    prefetch_row(rows[members[std::min(i + kRowsAhead, members.size() - 1)]], width);
    const float* row = rows[members[i]];
    for (int64_t column = 0; column < width; column += kLanes) {
      store_some(out[i] + column, width - column, load_some(row + column, width - column));
    }
  }
}

void draw_rows(const DrawRowsArgs& args) {
  constexpr float kWithinTwoDeviations = 0.95449972F;
  for (size_t i = 0; i < args.slots.size(); ++i) {
    for (int64_t column = 0; column < args.width; column += kLanes) {
      Floats x = uniform_draws(args.seeds[i], column);
      if (args.law == DrawRowsArgs::Law::truncated_normal) x *= kWithinTwoDeviations;
      if (args.law != DrawRowsArgs::Law::uniform) x = normal_quantile(x);
      store_some(args.values[args.slots[i]] + column, args.width - column, args.center + args.spread * x);
    }
  }
}

void update_rows(const UpdateRowsArgs& args) {
  using enum UpdateRule::Kind;
  switch (args.rule.kind) {
    case sgd: return update_elements<sgd>(args);
    case adagrad: return update_elements<adagrad>(args);
    case rowwise_adagrad: return update_rowwise(args);
    case adam: return update_elements<adam>(args);
    case ftrl: return update_elements<ftrl>(args);
  }
}

}  // namespace plait::cpu::PLAIT_ISA
