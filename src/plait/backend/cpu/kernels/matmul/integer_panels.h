#pragma once

// The layout of a quantised matrix. A panel is cut into chunks of 256 inputs, and a chunk is a header of scales and
// then its groups of elements. Kernels are compiled for each way to store elements, and branch on the type of the
// scales.
//
// The first panel is preceded by a gain for each input, or by the inputs' order, if the format has them. An input's
// weights were divided by its gain, and its activations are multiplied by it. Trained models have inputs whose weights
// are all large, which would otherwise coarsen the scales of their whole blocks. int8 is more accurate without gains,
// since there the activations' rounding matters as much as the weights'.

#include "plait/backend/cpu/kernels/matmul/integer_formats.h"
#include "plait/backend/cpu/kernels/matmul/packing.h"

namespace plait::cpu::PLAIT_ISA {

constexpr int kChunk = WeightFormat::kLargestBlock;
constexpr int kMaxChunkScales = kChunk / WeightFormat::kSmallestBlock;

/// A chunk's elements as bytes, laid out [step][half].
using ChunkBytes = std::array<Words, kChunk / 2>;

/// A chunk before it is packed. weight_format.h says what its numbers mean.
struct LooseChunk {
  ChunkBytes elements;
  std::array<Pair<Floats>, kMaxChunkScales> scales;
  std::array<Pair<Floats>, kMaxChunkScales> shifts;
  Pair<Floats> super_scale;
  Pair<Floats> super_minimum;
};

/// weight = scale·(byte - offset) + minimum
struct ChunkScales {
  std::array<Pair<Floats>, kMaxChunkScales> scales;
  std::array<Pair<Floats>, kMaxChunkScales> minima;  // Only if the format has a shift.
};

struct IntegerPanels : PanelShape {
  /// Throws if there are no kernels for the matrix's format.
  explicit IntegerPanels(const PackedMatrix& matrix);

  std::byte* chunk(int64_t panel, int64_t index) const {
    return data + panels_at + panel * panel_bytes + index * chunk_bytes;
  }
  /// These two are for a chunk with so many groups.
  Words* elements(std::byte* chunk, int64_t own_groups) const {
    return reinterpret_cast<Words*>(chunk + (own_groups == chunk_groups ? header_bytes : short_header_bytes));
  }
  int scales_in(int64_t own_groups) const { return static_cast<int>((own_groups - 1) >> groups_per_scale_log2) + 1; }
  int64_t groups_in(int64_t index) const { return std::min<int64_t>(chunk_groups, groups - index * chunk_groups); }
  float* gains() const { return format.has_gains ? reinterpret_cast<float*>(data) : nullptr; }
  int32_t* order() const { return format.has_order ? reinterpret_cast<int32_t*>(data) : nullptr; }
  int64_t bytes() const { return panels_at + count * panel_bytes; }

  void write(int64_t panel, int64_t index, const LooseChunk& loose) const;
  void expand_scales(const std::byte* chunk, int64_t own_groups, ChunkScales& out) const;

  WeightFormat format;
  std::byte* data;

  int bits;    // Of a stored element: 2 to 6, or 8.
  int group;   // Inputs whose products are summed exactly: 16 or 32.
  int offset;  // A byte in a product is a level plus this.
  int largest_byte;
  float largest_norm;  // That half a group's levels can have.
  Words code_book{};   // With the offset, for `look_up_bytes`.

  int chunk_scales;
  int chunk_groups;
  int groups_per_scale_log2;
  int64_t groups;  // In each panel.
  int64_t chunks;
  // In a header, the scales come first. Then come these, each if the format has it.
  int64_t shifts_at;
  int64_t super_scale_at;
  int64_t super_minimum_at;
  int64_t header_bytes;
  int64_t short_header_bytes;  // Of a last chunk that is not full. If nothing follows the scales, it ends with its own.
  int64_t chunk_bytes;
  int64_t panel_bytes;
  int64_t panels_at;

  bool needs_wide_sums() const { return largest_norm > kLargestNarrowNorm; }
};

constexpr NumberType kByteNumber = integer_number(8);

/// The bytes that one number for each output of a panel takes.
constexpr int64_t panel_row_bytes(NumberType type) { return kPanel * type.bits / 8; }

/// Reads a chunk's header, and gives the numbers of `ChunkScales` one block at a time.
class StoredScales {
 public:
  StoredScales(const IntegerPanels& panels, const std::byte* chunk)
      : scales_(chunk),
        shifts_(chunk + panels.shifts_at),
        type_(panels.format.scale.type),
        shift_(panels.format.shift),
        has_supers_(panels.format.super_scale),
        offset_(static_cast<float>(panels.offset)) {
    if (!has_supers_) return;
    const NumberType type = panels.format.super_scale.type;
    super_scale_ = numbers(type, chunk + panels.super_scale_at, 0);
    if (shift_ == Shift::minimum) super_minimum_ = numbers(type, chunk + panels.super_minimum_at, 0);
  }

  bool has_minima() const { return shift_ != Shift::none; }
  Pair<Floats> scale(int64_t block) const { return times(super_scale_, numbers(type_, scales_, block)); }

  Pair<Floats> minimum(int64_t block, const Pair<Floats>& scale) const {
    if (shift_ == Shift::zero_point) {
      const Pair<Floats> zero = numbers(kByteNumber, shifts_, block);
      return {-scale[0] * zero[0], -scale[1] * zero[1]};
    }
    const Pair<Floats> own = times(super_minimum_, numbers(type_, shifts_, block));
    return {fma(scale[0], splat(offset_), own[0]), fma(scale[1], splat(offset_), own[1])};
  }

 private:
  [[gnu::always_inline]] static Pair<Floats> numbers(NumberType type, const std::byte* first, int64_t index) {
    if (type.bits == 8) {
      const auto* bytes = reinterpret_cast<const int8_t*>(first) + index * kPanel;
      return {from_bytes(bytes), from_bytes(bytes + kLanes)};
    }
    const std::byte* at = first + index * panel_row_bytes(kF16Number);
    if (type.kind == NumberType::Kind::bfloat) return {low_bf16(load<Words>(at)), high_bf16(load<Words>(at))};
    if (type.bits == 16) return {from_f16(load<Halves>(at)), from_f16(load<Halves>(at + sizeof(Halves)))};
    at = first + index * panel_row_bytes(kF32Number);
    return {load(at), load(at + sizeof(Floats))};
  }

  Pair<Floats> times(const Pair<Floats>& supers, const Pair<Floats>& own) const {
    if (!has_supers_) return {own[0], own[1]};
    return {supers[0] * own[0], supers[1] * own[1]};
  }

  const std::byte* scales_;
  const std::byte* shifts_;
  NumberType type_;
  Shift shift_;
  bool has_supers_;
  float offset_;
  Pair<Floats> super_scale_{};
  Pair<Floats> super_minimum_{};
};

/// Visits the `Elements` of a matrix.
template <class Visitor>
auto visit_elements(const IntegerPanels& panels, const Visitor& visitor) {
  const auto with_group = [&]<int kGroup>() {
    if (panels.format.element == kCodeNumber) return visitor(Elements<4, kGroup, true>{});
    switch (panels.bits) {
      case 2: return visitor(Elements<2, kGroup>{});
      case 3: return visitor(Elements<3, kGroup>{});
      case 4: return visitor(Elements<4, kGroup>{});
      case 5: return visitor(Elements<5, kGroup>{});
      case 6: return visitor(Elements<6, kGroup>{});
      default: return visitor(Elements<8, kGroup>{});
    }
  };
  return panels.group == 16 ? with_group.template operator()<16>() : with_group.template operator()<32>();
}

}  // namespace plait::cpu::PLAIT_ISA
