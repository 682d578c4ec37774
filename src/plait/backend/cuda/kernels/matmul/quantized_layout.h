#pragma once

// Where the numbers of a quantised matrix lie. Nothing is rounded to put them there.
//
// Any gains, or any order, come first. Then come records, each for a tile of 16 rows and a chunk of 256 inputs, and
// laid out for the warp that multiplies by it. Lane (g, t) has rows g and g + 8, and of each 16 inputs, the four from
// 4t on: so each 16 inputs are four pairs, which are one operand of `multiply_add`. A record holds:
//
//   the elements                 in words that `element_place` describes, dealt to the lanes four at a time
//   the scales                   for each 8 blocks, four to a lane: blocks 2t and 2t + 1 of its rows
//   any zero points or minima    likewise
//   any super-scales and minima  two f32 for each g

#include "plait/backend/cuda/kernels/matmul/tiles.h"
#include "plait/backend/cuda/kernels/views.h"
#include "plait/backend/operands.h"

namespace plait::cuda {

constexpr int kChunkInputs = WeightFormat::kLargestBlock;

enum class StoredNumber : uint8_t { f32, bf16, f16, int8, uint8 };

constexpr int bytes_of(StoredNumber type) { return type == StoredNumber::f32 ? 4 : type < StoredNumber::int8 ? 2 : 1; }

/// The number in the lowest bits.
PLAIT_DEVICE float value_of(StoredNumber type, uint32_t bits) {
  if (type == StoredNumber::f32) return float_of(bits);
  if (type == StoredNumber::bf16) return float_of(bits << 16);
  if (type == StoredNumber::f16) return widened(F16{static_cast<uint16_t>(bits)});
  return type == StoredNumber::int8 ? float(static_cast<int8_t>(bits)) : float(static_cast<uint8_t>(bits));
}

struct BitPlace {
  int word;
  int shift;
};

/// How elements are stored. Those of 5 and 6 bits have their lowest four in one plane of words, and the rest in a
/// second.
struct ElementStorage {
  constexpr int low_bits() const { return bits == 8 ? 8 : 4; }

  /// Where, among a lane's words, one plane of element `second` of a pair is. Integers are 16 bits apart, as two bf16
  /// will be. Two codes make a byte.
  constexpr BitPlace element_place(int pair, int second, bool high_plane) const {
    if (is_code) return {pair / 4, pair % 4 * 8 + second * 4};
    const int width = high_plane ? bits - 4 : low_bits();
    return {(high_plane ? 16 : 0) + pair * width / 16, pair * width % 16 + second * 16};
  }

  bool operator==(const ElementStorage&) const = default;

  int bits;
  bool is_code;
  int block;  // 16 or 32. The scale of a larger block is repeated.
};

/// Each has kernels of its own. A format takes the first that can hold it.
constexpr std::array kElementStorages{ElementStorage{4, false, 32}, ElementStorage{4, true, 32},
                                      ElementStorage{4, true, 16},  ElementStorage{5, false, 32},
                                      ElementStorage{6, false, 32}, ElementStorage{6, false, 16},
                                      ElementStorage{8, false, 32}, ElementStorage{8, false, 16}};

struct QuantizedLayout {
  /// Throws if the format has no kernels.
  explicit QuantizedLayout(const PackedMatrix& matrix);

  constexpr int64_t bytes() const { return record_at(shape.tiles(), 0); }
  constexpr int64_t record_at(int64_t tile, int chunk) const {
    return header_bytes + (tile * chunks + chunk) * record_bytes;
  }

  // These count from a record's start.
  static constexpr int word_at(int lane, int word) { return (word / 4 * kWarp + lane) * 16 + word % 4 * 4; }
  static constexpr int number_index(int row, int block) {
    return (block / 8 * kWarp + row % 8 * 4 + block % 8 / 2) * 4 + block % 2 * 2 + row / 8;
  }
  static constexpr int super_index(int row) { return row % 8 * 2 + row / 8; }

  PLAIT_DEVICE const float* gains(const std::byte* matrix) const {
    return has_gains ? reinterpret_cast<const float*>(matrix) : nullptr;
  }
  PLAIT_DEVICE const int32_t* order(const std::byte* matrix) const {
    return has_order ? reinterpret_cast<const int32_t*>(matrix) : nullptr;
  }

  /// Calls `visit.template operator()<storage>()`.
  template <class Visit, size_t kIndex = 0>
  void visit_storage(const Visit& visit) const {
    if (storage == kElementStorages[kIndex]) return visit.template operator()<kElementStorages[kIndex]>();
    if constexpr (kIndex + 1 < kElementStorages.size()) visit_storage<Visit, kIndex + 1>(visit);
  }

  TileShape shape;
  ElementStorage storage{};
  /// A stored element's level is its entry here, or else the element less half of its range.
  CodeBook code_book{};
  int middle = 0;  // The format's element whose level is 0.
  Shift shift;
  StoredNumber scale_type{};
  StoredNumber shift_type{};
  bool has_supers;
  bool has_gains;
  bool has_order;

  int chunks;
  int header_bytes = 0;
  int scales_at = 0;
  int shifts_at = 0;
  int super_scales_at = 0;
  int super_minima_at = 0;
  int record_bytes = 0;
};

}  // namespace plait::cuda
