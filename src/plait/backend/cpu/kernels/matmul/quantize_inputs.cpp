#include "plait/backend/cpu/kernels/matmul/quantize.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

template <int kGroup>
using GroupColumns = std::array<Floats, kGroup>;

/// Of a few scales from `smallest` up, the one whose levels happen to lie closest to `x`.
template <int kGroup>
Floats closest_scale(const GroupColumns<kGroup>& x, Floats smallest) {
  constexpr std::array kFactors{1.0F, 1.008F, 1.016F, 1.024F, 1.032F, 1.04F, 1.048F, 1.056F};
  std::array<Floats, kFactors.size()> inverses;
  std::array<Floats, kFactors.size()> errors{};
  unrolled<kFactors.size()>([&](int i) { inverses[i] = 1.0F / (smallest * kFactors[i]); });
  for (const Floats input : x) {
    unrolled<kFactors.size()>([&](int i) {
      const Floats miss = fma(input, inverses[i], kRounder - fma(input, inverses[i], splat(kRounder)));
      errors[i] = fma(miss, miss, errors[i]);
    });
  }
  Floats best = smallest;
  Floats least = errors[0];
  unrolled<kFactors.size()>([&](int i) {
    const Floats error = errors[i] * (kFactors[i] * kFactors[i]);
    best = error < least ? smallest * kFactors[i] : best;
    least = min(error, least);
  });
  return best;
}

/// Quantises the groups of activations in the first `count` lanes.
template <int kGroup>
void quantize_groups(const IntegerPanels& panels, const GroupColumns<kGroup>& x, int64_t count,
                     InputGroup<kGroup>* out) {
  const bool is_wide = panels.needs_wide_sums();
  const bool pairs_may_saturate = 2 * panels.largest_byte * 127 > INT16_MAX;
  const Floats smallest = byte_scale(x, is_wide ? kInfinity : INT16_MAX / panels.largest_norm, pairs_may_saturate);
  // Beside weights of all 8 bits, the activations' rounding is a large part of the error.
  const Floats scale = is_wide && panels.bits == 8 ? closest_scale<kGroup>(x, smallest) : smallest;
  const Floats inverse_scale = 1.0F / scale;
  // Beside its level, each word holds kRounder's bits, once for every input.
  Pair<Words> levels;
  levels.fill(splat(0U - kGroup / 2 * as<uint32_t>(kRounder)));
  std::array<Words, kGroup / 4> steps;
  unrolled<kGroup / 4>([&](int step) {
    steps[step] = step_bytes(step, [&](int k) {
      const auto level = as<Words>(fma(x[k], inverse_scale, splat(kRounder)));
      levels[k / 2 % 2] += level;
      return level;
    });
  });
  const Floats sum = convert<Floats>(as<Ints>(levels[0] + levels[1])) * scale;
  for (Words& half : levels) half *= static_cast<uint32_t>(kByteDotBias - panels.offset);
  Words start = NarrowSums::start_from(levels[0], levels[1]);
  if (is_wide) start = WideSums::start_from(levels[0], levels[1]);
  for (int64_t lane = 0; lane < count; ++lane) {
    unrolled<kGroup / 4>([&](int step) { out[lane].bytes[step] = steps[step][lane]; });
    out[lane].start = start[lane];
    out[lane].scale = scale[lane];
    out[lane].sum = sum[lane];
  }
}

template <int kGroup>
[[gnu::flatten]] void quantize_columns(const IntegerPanels& panels, const TensorView& x, Interval wanted,
                                       InputGroup<kGroup>* out) {
  const int64_t rows = x.shape[0];
  const float* const gains = panels.gains();
  const int32_t* const order = panels.order();
  const auto load_inputs = [&](const float* row, int64_t k) {
    if (order != nullptr) {
      std::array<float, kLanes> gathered{};
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, wanted.end - k); ++i) gathered[i] = row[order[k + i]];
      return load(gathered.data());
    }
    const Floats inputs = load_some(row + k, wanted.end - k);
    return gains != nullptr ? inputs * load(gains + k) : inputs;
  };
  int64_t row = 0;
  for (int64_t k = wanted.begin; k < wanted.end;) {
    GroupColumns<kGroup> columns;
    int64_t count = 0;
    for (; count < kLanes && k < wanted.end; ++count) {
      const float* const inputs = x.floats(row);
      unrolled<kGroup / 16>([&](int line) { __builtin_prefetch(inputs + k + 4 * kBlock + 16 * line); });
      unrolled<kGroup / kLanes>([&](int i) { columns[i * kLanes + count] = load_inputs(inputs, k + i * kLanes); });
      if (++row == rows) {
        row = 0;
        k += kGroup;
      }
    }
    for (Floats* square = columns.begin(); square != columns.end(); square += kLanes) {
      std::fill(square + count, square + kLanes, Floats{});
      transpose([&](int i) { return square[i]; }, [&](int i, Floats column) { square[i] = column; });
    }
    quantize_groups<kGroup>(panels, columns, count, out);
    out += count;
  }
}

}  // namespace

void quantize_inputs(const IntegerPanels& panels, const TensorView& x, Interval columns, std::byte* out) {
  if (panels.group == 16) return quantize_columns(panels, x, columns, reinterpret_cast<InputGroup<16>*>(out));
  quantize_columns(panels, x, columns, reinterpret_cast<InputGroup<32>*>(out));
}

}  // namespace plait::cpu::PLAIT_ISA
