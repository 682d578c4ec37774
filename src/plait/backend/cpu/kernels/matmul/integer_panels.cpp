#include "plait/backend/cpu/kernels/matmul/integer_panels.h"

#include <bit>
#include <cmath>

namespace plait::cpu::PLAIT_ISA {
namespace {

/// Each lane's integer as a signed byte.
Bytes to_bytes(Floats x) { return lowest_bytes(as<Words>(convert<Ints>(to_level(x)))); }

void store_numbers(NumberType type, std::byte* first, int index, const Pair<Floats>& numbers) {
  std::byte* at = first + index * panel_row_bytes(type);
  if (type == kBf16Number) return store(at, join_bf16(numbers[0], numbers[1]));
  for (const Floats half : numbers) {
    if (type == kF16Number) store(at, to_f16(half));
    if (type == kF32Number) store(at, half);
    if (type == kByteNumber) store(at, to_bytes(half));
    at += panel_row_bytes(type) / 2;
  }
}

bool has_kernels(const WeightFormat& format) {
  const auto is_scale = [](NumberType type) { return is_float({type}) || type == kByteNumber; };
  const auto& [kind, bits] = format.element;
  const int32_t block = format.scale.block;
  return (kind == NumberType::Kind::integer ? 1 <= bits && bits <= 8
                                            : format.element == kCodeNumber && format.shift == Shift::none) &&
         is_scale(format.scale.type) && block >= WeightFormat::kSmallestBlock && kChunk % block == 0 &&
         (!format.super_scale || (is_scale(format.super_scale.type) && format.super_scale.block == kChunk)) &&
         !(format.has_gains && format.has_order);
}

}  // namespace

IntegerPanels::IntegerPanels(const PackedMatrix& matrix)
    : PanelShape(matrix), format(matrix.format), data(matrix.data) {
  if (!has_kernels(format)) fail_unsupported_format(format, Device::cpu);
  bits = format.element.bits == 7 ? 8 : std::max<int>(format.element.bits, 2);
  group = std::min(format.scale.block, kBlock);
  largest_byte = (1 << format.element.bits) - 1;
  // A shift moves the levels anyway, so they are centred only where that keeps their sums within 16 bits.
  offset = format.shift != Shift::none && bits == 4 ? 0 : (largest_byte + 1) / 2;
  if (format.element == kCodeNumber) {
    const auto [lowest, highest] = std::ranges::minmax(format.code_book);
    offset = -lowest;
    largest_byte = highest + offset;
    std::array<uint8_t, sizeof code_book> bytes;
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = format.code_book[i % format.code_book.size()] + offset;
    code_book = as<Words>(bytes);
  }
  const auto largest_level = static_cast<float>(std::max(offset, largest_byte - offset));
  largest_norm =
      format.has_bounded_norms ? kLargestNarrowNorm : largest_level * std::sqrt(static_cast<float>(group) / 2);

  chunk_scales = kChunk / format.scale.block;
  chunk_groups = kChunk / group;
  groups_per_scale_log2 = std::countr_zero(static_cast<unsigned>(format.scale.block / group));
  groups = ceil_div(matrix.inputs, group);
  chunks = ceil_div(groups, chunk_groups);
  const bool has_minima = format.shift == Shift::minimum;
  const int64_t super_bytes = format.super_scale ? panel_row_bytes(format.super_scale.type) : 0;
  shifts_at = chunk_scales * panel_row_bytes(format.scale.type);
  super_scale_at = shifts_at + (has_minima                          ? shifts_at
                                : format.shift == Shift::zero_point ? int64_t{chunk_scales} * kPanel
                                                                    : 0);
  super_minimum_at = super_scale_at + super_bytes;
  header_bytes = round_up(super_minimum_at + (has_minima ? super_bytes : 0), sizeof(Words));
  const int64_t group_bytes = kPanel * group * bits / 8;
  chunk_bytes = header_bytes + chunk_groups * group_bytes;
  short_header_bytes =
      format.shift == Shift::none && !format.super_scale
          ? round_up(scales_in(groups_in(chunks - 1)) * panel_row_bytes(format.scale.type), sizeof(Words))
          : header_bytes;
  panel_bytes = (chunks - 1) * header_bytes + short_header_bytes + groups * group_bytes;
  panels_at = format.has_gains || format.has_order ? 4 * groups * group : 0;
}

void IntegerPanels::expand_scales(const std::byte* chunk, int64_t own_groups, ChunkScales& out) const {
  const StoredScales stored(*this, chunk);
  for (int block = 0, count = scales_in(own_groups); block < count; ++block) {
    const Pair<Floats> scale = stored.scale(block);
    unrolled<2>([&](int half) { out.scales[block][half] = scale[half]; });
    if (!stored.has_minima()) continue;
    const Pair<Floats> minimum = stored.minimum(block, scale);
    unrolled<2>([&](int half) { out.minima[block][half] = minimum[half]; });
  }
}

void IntegerPanels::write(int64_t panel, int64_t index, const LooseChunk& loose) const {
  std::byte* const header = chunk(panel, index);
  const auto centre = static_cast<float>(offset);
  const int64_t own_groups = groups_in(index);
  for (int i = 0; i < scales_in(own_groups); ++i) {
    store_numbers(format.scale.type, header, i, loose.scales[i]);
    if (format.shift == Shift::minimum) store_numbers(format.scale.type, header + shifts_at, i, loose.shifts[i]);
    if (format.shift == Shift::zero_point)
      store_numbers(kByteNumber, header + shifts_at, i, {loose.shifts[i][0] - centre, loose.shifts[i][1] - centre});
  }
  if (format.super_scale) {
    store_numbers(format.super_scale.type, header + super_scale_at, 0, loose.super_scale);
    if (format.shift == Shift::minimum)
      store_numbers(format.super_scale.type, header + super_minimum_at, 0, loose.super_minimum);
  }
  visit_elements(*this, [&]<class Stored>(Stored) {
    for (int64_t i = 0; i < own_groups; ++i)
      Stored::write(elements(header, own_groups) + i * Stored::kStoredVectors, &loose.elements[i * Stored::kVectors]);
  });
}

}  // namespace plait::cpu::PLAIT_ISA
