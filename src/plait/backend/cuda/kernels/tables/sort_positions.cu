// A radix sort, from the lowest digit up. In each pass, a block counts the digits of its part, and then moves them.

#include "plait/backend/cuda/kernels/loops.h"
#include "plait/backend/cuda/kernels/tables/sort_positions.h"

namespace plait::cuda {
namespace {

struct RadixPass {
  static constexpr int kDigits = 1 << PositionSortScratch::kDigitBits;
  static constexpr int kThreads = kDigits;
  static constexpr int kWarps = kThreads / kWarp;

  /// Calls `visit(i, whether there is such a key)` for this warp's part, in order.
  template <class Visit>
  PLAIT_DEVICE void for_own_keys(const Visit& visit) const {
    const int64_t begin = (int64_t{block_index()} * kWarps + thread_index() / kWarp) * keys_per_warp;
    for (int64_t first = begin; first < begin + keys_per_warp && first < count; first += kWarp) {
      const int64_t i = first + thread_index() % kWarp;
      visit(i, i < count);
    }
  }

  PLAIT_DEVICE void count_digits(uint32_t* tallies) const {
    for_own_keys([&](int64_t i, bool exists) {
      if (exists) atomic_add(&tallies[digit_of(keys[i])], 1U);
    });
  }

  PLAIT_DEVICE uint32_t digit_of(uint32_t key) const { return (key >> shift) % kDigits; }

  const uint32_t* keys;
  const uint32_t* positions;  // Null in the first pass.
  int64_t count;
  int64_t keys_per_warp;
  int blocks;
  int shift;
  uint32_t* counts;  // [blocks, kDigits]
};

struct CountDigitsKernel : RadixPass {
  using SharedMemory = std::array<uint32_t, kDigits>;

  PLAIT_DEVICE void operator()(SharedMemory& tallies) const {
    tallies[thread_index()] = 0;
    sync_block();
    count_digits(tallies.data());
    sync_block();
    counts[block_index() * kDigits + thread_index()] = tallies[thread_index()];
  }
};

struct MoveByDigitKernel : RadixPass {
  /// Where each warp's next key with each digit goes.
  using SharedMemory = std::array<std::array<uint32_t, kDigits>, kWarps>;

  PLAIT_DEVICE void operator()(SharedMemory& places) const {
    for (auto& of_warp : places) of_warp[thread_index()] = 0;
    sync_block();
    uint32_t* own_places = places[thread_index() / kWarp].data();
    count_digits(own_places);
    uint32_t place = first_place_of(thread_index());
    for (auto& of_warp : places) {
      const uint32_t tally = of_warp[thread_index()];
      of_warp[thread_index()] = place;
      place += tally;
    }
    sync_block();
    for_own_keys([&](int64_t i, bool exists) { move(i, exists, own_places); });
  }

  /// Where this block's first key with the digit goes. It is a barrier.
  PLAIT_DEVICE uint32_t first_place_of(int digit) const {
    uint32_t in_all_blocks = 0;
    uint32_t in_earlier_blocks = 0;
    PLAIT_UNROLL_SOME
    for (int block = 0; block < blocks; ++block) {
      const uint32_t tally = counts[block * kDigits + digit];
      in_all_blocks += tally;
      in_earlier_blocks += block < block_index() ? tally : 0;
    }
    uint32_t total = 0;
    return block_sum_before<kThreads>(in_all_blocks, total) + in_earlier_blocks;
  }

  PLAIT_DEVICE void move(int64_t i, bool exists, uint32_t* places) const {
    const uint32_t key = exists ? keys[i] : 0;
    const uint32_t digit = digit_of(key);
    uint32_t alike = ballot(exists);  // The lanes with the same digit.
    PLAIT_UNROLL
    for (int bit = 1; bit < kDigits; bit *= 2) {
      const uint32_t with_bit = ballot((digit & bit) != 0);
      alike &= (digit & bit) != 0 ? with_bit : ~with_bit;
    }
    const int rank = count_bits(alike & ((1U << thread_index() % kWarp) - 1));
    const uint32_t place = places[digit] + rank;
    sync_warp();
    if (exists) {
      out.keys[place] = key;
      out.positions[place] = positions != nullptr ? positions[i] : i;
      if (rank == 0) places[digit] += count_bits(alike);
    }
    sync_warp();
  }

  KeyedPositions out;
};

}  // namespace

KeyedPositions sort_positions(const uint32_t* keys, int64_t count, const PositionSortScratch& scratch) {
  // Each block reads the counts of all, so there are few.
  const int64_t keys_per_warp = round_up(
      std::max<int64_t>(ceil_div(count, PositionSortScratch::kMaxBlocks * RadixPass::kWarps), 4 * kWarp), kWarp);
  const auto blocks = static_cast<int>(ceil_div(count, keys_per_warp * RadixPass::kWarps));
  RadixPass pass{keys, nullptr, count, keys_per_warp, blocks, 0, scratch.counts};
  for (int turn = 0;; turn = 1 - turn) {
    const KeyedPositions out = scratch.turns[turn];
    launch(blocks, CountDigitsKernel{pass});
    launch(blocks, MoveByDigitKernel{pass, out});
    pass.shift += PositionSortScratch::kDigitBits;
    if (count <= int64_t{1} << pass.shift) return out;
    pass.keys = out.keys;
    pass.positions = out.positions;
  }
}

}  // namespace plait::cuda
