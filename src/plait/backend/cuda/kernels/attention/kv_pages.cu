// An attention's part of a page is [keys, values][head][slot][channel], so that one head's keys in it are one run of
// memory.

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/vector_view.h"

namespace plait::cuda {
namespace {

TensorView first_page(const KvPages& pages) {
  return TensorView::contiguous(pages.data, pages.dtype,
                                {1, 2, pages.heads, kPageTokens, round_up(pages.head_dim, kVectorSize)}, Device::cuda);
}

/// Some of the channels of a token's slot.
struct SlotChannels {
  SlotChannels(const StoreKvArgs& args, bool values, Interval channels)
      : pool(pool_of(args.pages, values).slice(3, channels.begin, channels.size())) {}

  PLAIT_DEVICE void store(const FloatVector& vector, int64_t first, int32_t slot, int64_t head) const {
    pool.store(vector, first, slot / kPageTokens, slot % kPageTokens, head);
  }

  VectorView pool;
};

/// One half of each head's channels.
struct RotatedHalf {
  RotatedHalf(const ops::Rope& call, const StoreKvArgs& args, Interval channels)
      : x(call.x.slice(2, channels.begin, channels.size())),
        cos(call.cos.slice(2, channels.begin, channels.size())),
        sin(call.sin.slice(2, channels.begin, channels.size())),
        values(args.values.slice(2, channels.begin, channels.size())),
        key_slots(args, false, channels),
        value_slots(args, true, channels) {}

  VectorView x;
  VectorView cos;
  VectorView sin;
  VectorView values;
  SlotChannels key_slots;
  SlotChannels value_slots;
};

}  // namespace

int64_t page_bytes(const KvPages& pages) { return first_page(pages).size() * bit_width(pages.dtype) / 8; }

TensorView pool_of(const KvPages& pages, bool values) {
  TensorView by_head = first_page(pages).transposed(0, 1)[values ? 1 : 0];  // [page, head, slot, channel]
  by_head.strides[0] = pages.stride * 8 / bit_width(pages.dtype);
  return by_head.transposed(1, 2).slice(3, 0, pages.head_dim);
}

void store_kv(const StoreKvArgs& args) {
  const VectorView keys(args.keys);
  const VectorView values(args.values);
  const SlotChannels key_slots(args, false, {0, args.pages.head_dim});
  const SlotChannels value_slots(args, true, {0, args.pages.head_dim});
  const int32_t* slots = args.slots.data();
  const int64_t heads = args.pages.heads;
  for_row_vectors(args.keys.shape[0] * heads, args.pages.head_dim, [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    const int64_t token = row / heads;
    const int64_t head = row % heads;
    const int32_t slot = slots[token];
    const FloatVector value = values.load(i, token, head);
    key_slots.store(keys.load(i, token, head), i, slot, head);
    value_slots.store(value, i, slot, head);
  });
}

void rope_and_store_kv(const ops::Rope& call, const StoreKvArgs& args) {
  const int64_t pairs = args.pages.head_dim / 2;
  const RotatedHalf low(call, args, {0, pairs});
  const RotatedHalf high(call, args, {pairs, 2 * pairs});
  const int32_t* slots = args.slots.data();
  const int64_t heads = call.x.shape[1];
  const int64_t query_heads = heads - args.pages.heads;
  for_row_vectors(call.x.shape[0] * heads, pairs, [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    const int64_t token = row / heads;
    const int64_t head = row % heads;
    const int64_t kv_head = head - query_heads;
    // Everything is read before anything is written, so the loads overlap, and the values may be the keys.
    const int32_t slot = slots[token];
    const FloatVector low_values = kv_head >= 0 ? low.values.load(i, token, kv_head) : FloatVector{};
    const FloatVector high_values = kv_head >= 0 ? high.values.load(i, token, kv_head) : FloatVector{};
    const FloatVector a = low.x.load(i, token, head);
    const FloatVector b = high.x.load(i, token, head);
    const FloatVector first = map_vectors([](float x, float y, float cos, float sin) { return x * cos - y * sin; }, a,
                                          b, low.cos.load(i, token), low.sin.load(i, token));
    const FloatVector second = map_vectors([](float x, float y, float cos, float sin) { return y * cos + x * sin; }, a,
                                           b, high.cos.load(i, token), high.sin.load(i, token));
    low.x.store(first, i, token, head);
    high.x.store(second, i, token, head);
    if (kv_head < 0) return;
    low.key_slots.store(first, i, slot, kv_head);
    high.key_slots.store(second, i, slot, kv_head);
    low.value_slots.store(low_values, i, slot, kv_head);
    high.value_slots.store(high_values, i, slot, kv_head);
  });
}

// Each thread copies the same bytes of every page, which keeps the copies in order.
void copy_pages(std::byte* pages, int64_t stride, std::span<const PageCopy> copies) {
  const int64_t quads = stride / int64_t{sizeof(Quad)};
  auto* all = reinterpret_cast<Quad*>(pages);
  const PageCopy* list = copies.data();
  const int64_t count = std::ssize(copies);
  for_elements(count > 0 ? 1 : 0, quads, [=] PLAIT_LAMBDA(int64_t, int64_t i) {
    for (int64_t n = 0; n < count; ++n)
      store_quad(all + list[n].destination * quads + i, load_quad(all + list[n].source * quads + i));
  });
}

}  // namespace plait::cuda
