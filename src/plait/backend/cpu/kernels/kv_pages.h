#pragma once

#include "plait/backend/cpu/kernels/float_formats.h"
#include "plait/backend/operands.h"

namespace plait::cpu::PLAIT_ISA {

constexpr int kPageTokens = kBlock;

/// The layout of a page: [layer][head][keys, values]. Both are packed as weights are, so that attention can use
/// matmul's tiles. Keys map channels to positions, in kPageTokens / kPanel panels. Values map positions to channels,
/// in panels of one block each.
template <class Format>
struct PageLayout {
  using Block = typename Format::Block;

  explicit PageLayout(const KvPages& pages)
      : pages(pages),
        channel_blocks(ceil_div(pages.head_dim, kBlock)),
        blocks_each(channel_blocks * kPageTokens / kPanel) {}

  int64_t page_blocks() const { return pages.layers * pages.heads * 2 * blocks_each; }

  Block* keys(int64_t page, int64_t layer, int64_t head) const {
    return reinterpret_cast<Block*>(pages.data) + page * page_blocks() + (layer * pages.heads + head) * 2 * blocks_each;
  }

  Block* values(int64_t page, int64_t layer, int64_t head) const { return keys(page, layer, head) + blocks_each; }

  KvPages pages;
  int64_t channel_blocks;
  int64_t blocks_each;  // Of one head's keys, and of its values.
};

}  // namespace plait::cpu::PLAIT_ISA
