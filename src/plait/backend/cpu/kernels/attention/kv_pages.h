#pragma once

#include "plait/backend/cpu/kernels/matmul/float_formats.h"
#include "plait/backend/operands.h"

namespace plait::cpu::PLAIT_ISA {

template <class Visitor>
auto visit_page_format(DType dtype, const Visitor& visitor) {
  return dtype == DType::int8 ? visitor(Int8KvFormat{}) : visit_float_format(dtype, visitor);
}

/// The layout of an attention's part of a page: [head][keys, values, and for int8 their scales]. Both are packed as
/// weights are, so that attention can use matmul's tiles. Keys map channels to positions, in kPageTokens / kPanel
/// panels. Values map positions to channels, in panels of one block each.
template <class Format>
struct PageLayout {
  using Block = typename Format::Block;
  static constexpr bool kScaled = std::is_same_v<Format, Int8KvFormat>;

  explicit PageLayout(const KvPages& pages)
      : pages(pages),
        channel_blocks(ceil_div(pages.head_dim, kBlock)),
        blocks_each(channel_blocks * kPageTokens / kPanel),
        head_bytes(2 * (blocks_each * sizeof(Block) + (kScaled ? kPageTokens * sizeof(float) : 0))) {}

  int64_t page_bytes() const { return pages.heads * head_bytes; }

  Block* keys(int64_t page, int64_t head) const {
    return reinterpret_cast<Block*>(pages.data + page * pages.stride + head * head_bytes);
  }

  Block* values(Block* keys) const { return keys + blocks_each; }
  float* key_scales(Block* keys) const { return reinterpret_cast<float*>(keys + 2 * blocks_each); }
  float* value_scales(Block* keys) const { return key_scales(keys) + kPageTokens; }

  KvPages pages;
  int64_t channel_blocks;
  int64_t blocks_each;  // The blocks in one head's keys. Its values have as many.
  int64_t head_bytes;
};

}  // namespace plait::cpu::PLAIT_ISA
