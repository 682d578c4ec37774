// Moves quantised weights into their layout, and reads single weights from it.

#include "plait/backend/cuda/kernels/matmul/quantized_packing.h"

#include <vector>

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/matmul/embed.h"

namespace plait::cuda {
namespace {

std::optional<StoredNumber> stored_number(NumberType type) {
  if (type == kF32Number) return StoredNumber::f32;
  if (type == kBf16Number) return StoredNumber::bf16;
  if (type == kF16Number) return StoredNumber::f16;
  return type == integer_number(8) ? std::optional(StoredNumber::int8) : std::nullopt;
}

PLAIT_DEVICE void write_number(StoredNumber type, std::byte* numbers, int index, float value) {
  if (type == StoredNumber::f32) {
    reinterpret_cast<float*>(numbers)[index] = value;
  } else if (bytes_of(type) == 2) {
    const uint32_t pair = type == StoredNumber::bf16 ? narrow_pair<Bf16>(value, 0) : narrow_pair<F16>(value, 0);
    reinterpret_cast<uint16_t*>(numbers)[index] = static_cast<uint16_t>(pair);
  } else {
    numbers[index] = static_cast<std::byte>(static_cast<int>(value));
  }
}

PLAIT_DEVICE float read_number(StoredNumber type, const std::byte* numbers, int index) {
  const int first_byte = index * bytes_of(type);
  return value_of(type, reinterpret_cast<const uint32_t*>(numbers)[first_byte / 4] >> first_byte % 4 * 8);
}

/// Writes one lane's part of a record. `rows` are its two.
PLAIT_DEVICE void write_lane(const QuantizedLayout& layout, std::byte* record, int lane,
                             const std::array<const UnpackedChunk*, 2>& rows) {
  const ElementStorage storage = layout.storage;
  const int t = lane % 4;
  std::array<uint32_t, 32> words{};
  PLAIT_NO_UNROLL
  for (int i = 0; i < 128; ++i) {
    const int pair = i / 2;
    const int given = rows[pair % 2]->elements[pair / 4 * 16 + 4 * t + pair % 4 / 2 * 2 + i % 2];
    const uint32_t element =
        (storage.is_code ? given : given - layout.middle + (1 << (storage.bits - 1))) & ((1 << storage.bits) - 1);
    const BitPlace low = storage.element_place(pair, i % 2, false);
    words[low.word] |= (element & ((1 << storage.low_bits()) - 1)) << low.shift;
    if (storage.bits == storage.low_bits()) continue;
    const BitPlace high = storage.element_place(pair, i % 2, true);
    words[high.word] |= element >> 4 << high.shift;
  }
  for (int word = 0; word < 4 * storage.bits; ++word)
    *reinterpret_cast<uint32_t*>(record + QuantizedLayout::word_at(lane, word)) = words[word];

  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    for (int block = t; block < kChunkInputs / storage.block; block += 4) {
      const int index = QuantizedLayout::number_index(row, block);
      write_number(layout.scale_type, record + layout.scales_at, index, rows[half]->scales[block]);
      if (layout.shift != Shift::none)
        write_number(layout.shift_type, record + layout.shifts_at, index, rows[half]->shifts[block]);
    }
    if (!layout.has_supers || t > 0) continue;
    const int index = QuantizedLayout::super_index(row);
    write_number(StoredNumber::f32, record + layout.super_scales_at, index, rows[half]->super_scale);
    if (layout.shift == Shift::minimum)
      write_number(StoredNumber::f32, record + layout.super_minima_at, index, rows[half]->super_minimum);
  }
}

/// The weight of a matrix that is not gated, by the formula in weight_format.h, but for the gain.
PLAIT_DEVICE float stored_weight(const QuantizedLayout& layout, const std::byte* matrix, int output, int input) {
  const ElementStorage storage = layout.storage;
  const std::byte* record = matrix + layout.record_at(output / kTileOutputs, input / kChunkInputs);
  const int row = output % kTileOutputs;
  const int k = input % kChunkInputs;
  const auto plane = [&](bool high, int bits) {
    const BitPlace place = storage.element_place(k / 16 * 4 + k % 4 / 2 * 2 + row / 8, k % 2, high);
    const int at = QuantizedLayout::word_at(row % 8 * 4 + k % 16 / 4, place.word);
    return static_cast<int>(*reinterpret_cast<const uint32_t*>(record + at) >> place.shift & ((1 << bits) - 1));
  };
  int element = plane(false, storage.low_bits());
  if (storage.bits > storage.low_bits()) element |= plane(true, storage.bits - 4) << 4;
  const int level = storage.is_code ? layout.code_book[element] : element - (1 << (storage.bits - 1));

  const auto times_super = [&](int supers_at, float number) {
    return layout.has_supers
               ? read_number(StoredNumber::f32, record + supers_at, QuantizedLayout::super_index(row)) * number
               : number;
  };
  const int index = QuantizedLayout::number_index(row, k / storage.block);
  const float scale =
      times_super(layout.super_scales_at, read_number(layout.scale_type, record + layout.scales_at, index));
  if (layout.shift == Shift::none) return scale * static_cast<float>(level);
  const float shift = read_number(layout.shift_type, record + layout.shifts_at, index);
  const auto given = static_cast<float>(level + layout.middle);
  return layout.shift == Shift::zero_point ? scale * (given - shift)
                                           : scale * given + times_super(layout.super_minima_at, shift);
}

struct QuantizedTable {
  PLAIT_DEVICE int input_at(int place) const { return layout.has_order ? layout.order(data)[place] : place; }
  PLAIT_DEVICE float weight(int row, int place) const {
    return stored_weight(layout, data, row, place) * (layout.has_gains ? layout.gains(data)[place] : 1);
  }

  QuantizedLayout layout;
  const std::byte* data;
};

UnpackedChunk unpacked(const PackQuantizedArgs& args, const QuantizedRow& row, int chunk, int block_inputs) {
  const WeightFormat& format = args.format;
  const int64_t first = args.first_input + int64_t{chunk} * kChunkInputs;
  const int64_t count = std::min<int64_t>(args.matrix.inputs - int64_t{chunk} * kChunkInputs, kChunkInputs);
  UnpackedChunk out{};
  std::copy_n(row.elements + first, count, out.elements.begin());
  for (int64_t i = 0; i * block_inputs < count; ++i) {
    const int64_t block = (first + i * block_inputs) / format.scale.block;
    out.scales[i] = row.scales[block];
    if (format.shift != Shift::none) out.shifts[i] = row.shifts[block];
  }
  if (!format.super_scale) return out;
  out.super_scale = row.super_scales[first / format.super_scale.block];
  if (format.shift == Shift::minimum) out.super_minimum = row.super_minima[first / format.super_scale.block];
  return out;
}

}  // namespace

QuantizedLayout::QuantizedLayout(const PackedMatrix& matrix)
    : shape(matrix),
      shift(matrix.format.shift),
      has_supers(matrix.format.super_scale),
      has_gains(matrix.format.has_gains),
      has_order(matrix.format.has_order),
      chunks(static_cast<int>(ceil_div(matrix.inputs, kChunkInputs))) {
  const WeightFormat& format = matrix.format;
  const bool is_code = format.element == kCodeNumber;
  const auto* found = std::ranges::find_if(kElementStorages, [&](ElementStorage each) {
    return each.bits >= format.element.bits && format.scale.block % each.block == 0 && (each.is_code || !is_code);
  });
  const std::optional<StoredNumber> scales = stored_number(format.scale.type);
  if (!format.scale || !scales || found == kElementStorages.end() || (has_gains && has_order) ||
      (has_supers && format.super_scale.block != kChunkInputs))
    fail_unsupported_format(format, Device::cuda);

  storage = *found;
  middle = is_code ? 0 : 1 << (format.element.bits - 1);
  for (int code = 0; code < 16; ++code)
    code_book[code] = is_code ? format.code_book[code] : static_cast<int8_t>(code - middle);
  scale_type = *scales;
  shift_type = shift == Shift::minimum ? scale_type : StoredNumber::uint8;

  const int numbers = kTileOutputs * kChunkInputs / storage.block;
  constexpr int kSuperBytes = kTileOutputs * sizeof(float);
  header_bytes = has_gains || has_order ? 4 * chunks * kChunkInputs : 0;
  scales_at = kTileOutputs * kChunkInputs * storage.bits / 8;
  shifts_at = scales_at + numbers * bytes_of(scale_type);
  super_scales_at = shifts_at + (shift != Shift::none ? numbers * bytes_of(shift_type) : 0);
  super_minima_at = super_scales_at + (has_supers ? kSuperBytes : 0);
  record_bytes = super_minima_at + (has_supers && shift == Shift::minimum ? kSuperBytes : 0);
}

void write_records(const PackedMatrix& matrix, Interval outputs, const UnpackedChunk* chunks) {
  const QuantizedLayout layout(matrix);
  std::byte* data = matrix.data;
  const int64_t first_tile = outputs.begin / layout.shape.outputs_each();
  const int64_t tiles = ceil_div(outputs.size(), layout.shape.outputs_each());
  for_elements(tiles * layout.chunks, kWarp, [=] PLAIT_LAMBDA(int64_t record, int64_t lane) {
    const auto tile = static_cast<int>(record / layout.chunks);
    const auto chunk = static_cast<int>(record % layout.chunks);
    // Rows past the end repeat the last, and their results are never stored.
    const auto source = [&](int row) {
      const int64_t output = std::min<int64_t>(layout.shape.output_of(tile, row), outputs.size() - 1);
      return &chunks[(output + (layout.shape.is_up(row) ? outputs.size() : 0)) * layout.chunks + chunk];
    };
    const auto g = static_cast<int>(lane / 4);
    write_lane(layout, data + layout.record_at(first_tile + tile, chunk), static_cast<int>(lane),
               {source(g), source(g + 8)});
  });
}

void pack_quantized(const PackQuantizedArgs& args) {
  const QuantizedLayout layout(args.matrix);
  std::vector<UnpackedChunk> chunks;
  chunks.reserve((args.weights.size() + args.up.size()) * layout.chunks);
  for (const auto rows : {args.weights, args.up}) {
    for (const QuantizedRow& row : rows) {
      for (int chunk = 0; chunk < layout.chunks; ++chunk)
        chunks.push_back(unpacked(args, row, chunk, layout.storage.block));
    }
  }
  // Worker threads call this, and they are outside any `run`.
  cudaPointerAttributes memory{};
  check(cudaPointerGetAttributes(&memory, args.matrix.data), "packing weights");
  run({.gpu = memory.device}, [&] {
    auto* uploaded = scratch<UnpackedChunk>(ScratchArea::first, std::ssize(chunks));
    queue_copy(uploaded, chunks.data(), static_cast<int64_t>(std::span(chunks).size_bytes()));
    if (args.first_output == 0)
      queue_copy(args.matrix.data, args.order.data(), static_cast<int64_t>(args.order.size_bytes()));
    write_records(args.matrix, Interval{0, std::ssize(args.weights)} + args.first_output, uploaded);
  });
}

void embed_quantized(const EmbedArgs& args) {
  embed_rows(args, QuantizedTable{QuantizedLayout(args.table), args.table.data});
}

}  // namespace plait::cuda
