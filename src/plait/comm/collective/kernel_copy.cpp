#include "plait/comm/collective/kernel_copy.h"

#include <algorithm>

#include "plait/comm/collective/element_ops.h"

namespace plait::comm {
namespace {

/// From this size, one copy by the kernel is quicker than two through staging memory.
constexpr int64_t kMinKernelCopyBytes = 64 * kKiB;

/// The part of this rank's input that goes to `peer`, or of its output that comes from `peer`.
std::span<std::byte> block_for(int peer, BufferKind where, const CallLayout& layout, int ranks) {
  const std::span<std::byte> buffer = where == BufferKind::input ? layout.input() : layout.output();
  const Traits& kind = traits(layout.signature().operation);
  const bool is_one_block = !kind.has_blocks || (where == BufferKind::input ? kind.in : kind.out) == Holds::own;
  if (buffer.empty() || is_one_block) return buffer;
  const Interval block = layout.extent(where, peer, ranks);
  return buffer.subspan(block.begin, block.size());
}

}  // namespace

bool KernelCopy::applies_to(const CallLayout& layout) const {
  return !was_refused_ && group_.selector().may_use_kernel_copy(layout.signature());
}

void KernelCopy::publish_input(const CallLayout& layout) {
  if (!applies_to(layout)) return;
  int64_t longest = 0;
  for (int peer = 0; peer < group_.size(); ++peer) {
    if (peer == group_.rank()) continue;
    const std::span<std::byte> block = block_for(peer, BufferKind::input, layout, group_.size());
    group_.peer_queue(group_.rank(), peer).ordinary_block = block.data();
    longest = std::max(longest, std::ssize(block));
  }
  // Staging wins again where it can bypass the caches, and sooner in a broadcast, whose root is otherwise idle.
  const bool is_broadcast = layout.signature().operation == Operation::broadcast;
  const int64_t limit = is_broadcast ? kMinNonTemporalStagingBytes : kMinNonTemporalOutputBytes;
  rounds_.next_header().wants_kernel_copy =
      kMinKernelCopyBytes <= longest && longest < limit && !heap_.find(layout.input());
}

bool KernelCopy::try_run(const CallLayout& layout) {
  const auto wants_it = [&](int peer) { return rounds_.header(peer).wants_kernel_copy; };
  if (!applies_to(layout) || std::ranges::none_of(group_.locals(), wants_it)) return false;
  was_refused_ = !all_have_read(read_blocks(layout));
  return !was_refused_;
}

bool KernelCopy::read_blocks(const CallLayout& layout) {
  const Signature& call = layout.signature();
  const int rank = group_.rank();
  // Each rank starts with its own block, so that no two read the same process at once.
  for (int turn = 0; turn < group_.size(); ++turn) {
    const int peer = (rank + turn) % group_.size();
    const std::span<std::byte> to = block_for(peer, BufferKind::output, layout, group_.size());
    if (to.empty() || at(traits(call.operation).in, peer == call.root) == Holds::nothing) continue;
    if (peer == rank) {
      copy(to, block_for(rank, BufferKind::input, layout, group_.size()).data());
    } else if (!group_.own_control_block().memory.read(group_.control_block(peer).memory, to,
                                                       group_.peer_queue(peer, rank).ordinary_block)) {
      return false;
    }
  }
  return true;
}

bool KernelCopy::all_have_read(bool has_read) {
  const CallContext& context = rounds_.context();
  group_.own_control_block().kernel_copy_failed = !has_read;
  group_.own_control_block().has_read.store(context.round, std::memory_order_release);
  rounds_.notify_neighbours();
  bool all_have = true;
  for (const int peer : group_.locals()) {
    const RankControlBlock& theirs = group_.control_block(peer);
    watchdog_.await(context, peer, [&] { return theirs.has_read.load(std::memory_order_acquire) >= context.round; });
    all_have &= !theirs.kernel_copy_failed;
  }
  return all_have;
}

}  // namespace plait::comm
