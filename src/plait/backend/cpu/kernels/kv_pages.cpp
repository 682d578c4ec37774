#include "plait/backend/cpu/kernels/kv_pages.h"

#include "plait/backend/cpu/kernels/for_rows.h"
#include "plait/backend/cpu/kernels/kernels.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

template <class Format>
void store_token(const StoreKvArgs& args, const PageLayout<Format>& layout, int64_t token, int64_t head) {
  const int64_t page = args.slots[token] / kPageTokens;
  const int slot = args.slots[token] % kPageTokens;
  auto* keys = layout.keys(page, args.layer, head);
  auto* values = layout.values(page, args.layer, head);
  // Attention multiplies whole pages, giving unused slots no weight. That works unless a slot's last owner left a NaN.
  if (slot == 0) std::memset(keys, 0, 2 * layout.blocks_each * sizeof *keys);

  keys += slot / kPanel * layout.channel_blocks;
  for (int first = 0; first < args.pages.head_dim; first += kLanes) {
    const int64_t count = args.pages.head_dim - first;
    const auto key = Format::narrow(load_some(args.keys.floats(token, head) + first, count));
    const auto value = Format::narrow(load_some(args.values.floats(token, head) + first, count));
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      keys[first / kBlock][Format::index(first % kBlock, slot % kPanel) + Format::index(lane, 0)] = key[lane];
      values[first / kPanel][Format::index(slot, first % kPanel) + Format::index(0, lane)] = value[lane];
    }
  }
}

}  // namespace

int64_t page_bytes(const KvPages& pages) {
  return visit_float_format(pages.dtype, [&]<class Format>(Format) {
    return PageLayout<Format>(pages).page_blocks() * int64_t{sizeof(typename Format::Block)};
  });
}

void store_kv(const StoreKvArgs& args) {
  visit_float_format(args.pages.dtype, [&]<class Format>(Format) {
    const PageLayout<Format> layout(args.pages);
    const int64_t tokens = std::ssize(args.slots);
    // Threads divide the heads: one page's tokens share cache lines, and its first slot must be written first.
    for_rows(args.pages.heads, tokens * 2 * args.pages.head_dim, [&](int64_t head) {
      for (int64_t token = 0; token < tokens; ++token) store_token(args, layout, token, head);
    });
  });
}

}  // namespace plait::cpu::PLAIT_ISA
