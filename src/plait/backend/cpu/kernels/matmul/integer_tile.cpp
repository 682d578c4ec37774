#include "plait/backend/cpu/kernels/matmul/integer_tile.h"

#include "plait/backend/cpu/kernels/matmul/byte_matrices.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

/// Has the members of `StoredScales`.
struct UnpackedScales {
  const ChunkScales& all;
  bool is_shifted;

  bool has_minima() const { return is_shifted; }
  Pair<Floats> scale(int64_t block) const { return {all.scales[block][0], all.scales[block][1]}; }
  Pair<Floats> minimum(int64_t block, const Pair<Floats>& /*scale*/) const {
    return {all.minima[block][0], all.minima[block][1]};
  }
};

/// The same chunk of some panels that are equally far apart.
template <class Scales, size_t kCount>
struct Chunks {
  std::array<Scales, kCount> scales;
  const Words* elements;  // Of the first panel.
  int64_t stride = 0;     // In vectors.
  int64_t ahead = 0;      // For stored elements: the bytes from each to the memory to prefetch.
};

/// x[r]·levels[n] over one group, exactly, laid out [panel][row][half].
template <class Stored, class Exact, int kRows, class Scales, size_t kPanels>
auto group_products(const InputGroup<Stored::kGroup>* x, const Chunks<Scales, kPanels>& chunks, Words code_book) {
  constexpr int kSteps = Stored::kGroup / 4;
  constexpr int kLines = ceil_div(Stored::kStoredVectors * sizeof(Words), kCacheLine);
  std::array<typename Exact::Sums, kPanels * kRows * 2> sums;
  unrolled<kPanels * kRows * 2>(
      [&](int i) { sums[i] = as<typename Exact::Sums>(splat(Exact::kHasStart ? x[i / 2 % kRows].start : 0)); });
  unrolled<kSteps>([&](int step) {
    unrolled<kPanels>([&](int panel) {
      const Words* stored = chunks.elements + panel * chunks.stride;
      if constexpr (std::is_same_v<Scales, StoredScales>) {
        const char* upcoming = reinterpret_cast<const char*>(stored) + chunks.ahead;
#pragma GCC unroll 2
        for (int line = step * kLines / kSteps; line < (step + 1) * kLines / kSteps; ++line)
          __builtin_prefetch(upcoming + line * kCacheLine);
      }
      const Pair<Words> weights{Stored::read(stored, 2 * step, code_book),
                                Stored::read(stored, 2 * step + 1, code_book)};
      unrolled<kRows * 2>([&](int i) {
        auto& sum = sums[panel * kRows * 2 + i];
        // Left to itself, the compiler would put off the additions, and spill the products.
        sum = force_register(Exact::dot(sum, weights[i % 2], x[i / 2].bytes.data(), step));
      });
    });
  });
  return sums;
}

/// sums[r][n] += Σ over groups of x_scale[r]·scale[n]·(x[r]·levels[n]) + x_sum[r]·minimum[n], in order of groups.
template <class Stored, class Exact, int kRows, class Scales, size_t kPanels>
void multiply_chunks(const IntegerTile& tile, Chunks<Scales, kPanels> chunks) {
  constexpr int kSums = kPanels * kRows * 2;
  // Local copies, because the compiler must assume that a store could alias the fields of `tile`.
  const int64_t groups = tile.groups;
  const Words code_book = tile.panels.code_book;
  const int groups_per_scale_log2 = tile.panels.groups_per_scale_log2;
  const auto* x = reinterpret_cast<const InputGroup<Stored::kGroup>*>(tile.x);
  // If the float sums do not fit in registers beside the integer ones, they are best left where they are.
  constexpr bool kSumsFit = 2 * kSums + 8 <= kRegisters;
  std::array<Floats, kSums> held;
  auto* const stored_sums = reinterpret_cast<Floats*>(tile.sums);
  Floats* sums = kSumsFit ? held.data() : stored_sums;
  if (kSumsFit) unrolled<kSums>([&](int i) { held[i] = stored_sums[i]; });

  for (int64_t group = 0; group < groups; ++group, x += kRows, chunks.elements += Stored::kStoredVectors) {
    const auto products = [&] {
      if constexpr (kUnpacksAsMatrices && std::is_same_v<Scales, UnpackedScales>) {
        return matrix_products<kRows>(x, chunks.elements);
      } else {
        return group_products<Stored, Exact, kRows>(x, chunks, code_book);
      }
    }();
    // Otherwise the compiler also keeps a copy of each sum on the stack, and stores both.
    if constexpr (!kSumsFit) sums = hide_address(sums);
    const int64_t block = group >> groups_per_scale_log2;
    unrolled<kPanels>([&](int panel) {
      const Scales& scales = chunks.scales[panel];
      const Pair<Floats> scale = scales.scale(block);
      const auto add_terms = [&](const auto& term) {
        unrolled<kRows * 2>([&](int i) {
          Floats& sum = sums[panel * kRows * 2 + i];
          sum = term(Exact::total(products[panel * kRows * 2 + i]), x[i / 2], i % 2, sum);
        });
      };
      if (!scales.has_minima()) {
        return add_terms([&](Floats product, const auto& own, int half, Floats sum) {
          return fma(product, scale[half] * own.scale, sum);
        });
      }
      const Pair<Floats> minimum = scales.minimum(block, scale);
      add_terms([&](Floats product, const auto& own, int half, Floats sum) {
        return fma(product, scale[half] * own.scale, fma(minimum[half], splat(own.sum), sum));
      });
    });
  }
  if (kSumsFit) unrolled<kSums>([&](int i) { stored_sums[i] = held[i]; });
}

template <int kGroup, class Exact, int kRows>
[[gnu::flatten]] void multiply_unpacked(const IntegerTile& tile, const UnpackedChunk& chunk) {
  const UnpackedScales scales{chunk.scales, tile.panels.format.shift != Shift::none};
  multiply_chunks<Elements<8, kGroup>, Exact, kRows>(tile, Chunks<UnpackedScales, 1>{{scales}, chunk.bytes});
}

template <class Stored, class Exact, int kRows, int... kPanel>
[[gnu::flatten]] void multiply_stored(const IntegerTile& tile, const StoredChunks& chunks) {
  multiply_chunks<Stored, Exact, kRows>(tile, Chunks<StoredScales, sizeof...(kPanel)>{
                                                  {StoredScales(tile.panels, chunks.first + kPanel * chunks.stride)...},
                                                  tile.panels.elements(chunks.first, tile.groups),
                                                  chunks.stride / int64_t{sizeof(Words)},
                                                  chunks.ahead});
}

template <class Stored>
[[gnu::flatten]] void unpack_chunk(const IntegerPanels& panels, std::byte* chunk, int64_t groups, UnpackedChunk& out) {
  panels.expand_scales(chunk, groups, out.scales);
  const Words* stored = out.bytes = panels.elements(chunk, groups);
  if (Stored::kStoredVectors == Stored::kVectors && !kUnpacksAsMatrices) return;
  const Words code_book = panels.code_book;
  Words* bytes = out.memory.data();
  out.bytes = bytes;
  for (int64_t group = 0; group < groups; ++group, stored += Stored::kStoredVectors, bytes += Stored::kVectors) {
    const auto read = [&](int i) { return Stored::read(stored, i, code_book); };
    unrolled<Stored::kVectors>([&](int i) { bytes[i] = kUnpacksAsMatrices ? matrix_of_weights(i, read) : read(i); });
  }
}

template <class Stored, class Exact>
constexpr IntegerKernels kKernels = [] {
  IntegerKernels kernels{.unpack = unpack_chunk<Stored>};
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    kernels.on_unpacked = {nullptr, multiply_unpacked<Stored::kGroup, Exact, kIndex + 1>...};
  }(std::make_integer_sequence<int, kMaxIntegerRows>{});
  // Each kernel takes time to compile, so only the commonest elements get one for every number of rows.
  constexpr int kBits = 8 * Stored::kStoredVectors / Stored::kVectors;
  constexpr bool kIsCommon = Stored::kGroup == 32 ? kBits >= 4 : kBits == 6;
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    kernels.on_stored = {nullptr, multiply_stored<Stored, Exact, kIndex + 1, 0>...};
  }(std::make_integer_sequence<int, kIsCommon ? kMaxIntegerRows : 1>{});
  if constexpr (kBits >= 4) kernels.on_two_stored = multiply_stored<Stored, Exact, 1, 0, 1>;
  return kernels;
}();

}  // namespace

const IntegerKernels& IntegerKernels::of(const IntegerPanels& panels) {
  return *visit_elements(panels, [&]<int kBits, int kGroup, bool kIsCode>(Elements<kBits, kGroup, kIsCode> stored) {
    if constexpr (kBits == 8 || kIsCode) {
      if (panels.needs_wide_sums()) return &kKernels<decltype(stored), WideSums>;
    }
    if constexpr (kBits == 4 && kGroup == 32 && !kIsCode) {
      if (panels.offset == 0) return &kKernels<decltype(stored), UnsignedSums>;
    }
    return &kKernels<decltype(stored), NarrowSums>;
  });
}

}  // namespace plait::cpu::PLAIT_ISA
