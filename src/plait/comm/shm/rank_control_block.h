#pragma once

// What a rank of one communicator keeps in shared memory for its neighbours, the ranks on the same host. The memory
// starts as zeros. Counters only rise, and a release store to a counter publishes the plain fields that it covers.

#include <array>
#include <atomic>

#include "plait/comm/collective/algorithm_selector.h"
#include "plait/comm/shm/false_sharing.h"
#include "plait/comm/shm/futex_event.h"
#include "plait/comm/shm/heap.h"
#include "plait/comm/shm/process_memory.h"
#include "plait/core/integers.h"

namespace plait::comm {

/// What a rank publishes as it enters a round. A tiny call's signature and data share one cache line.
struct alignas(kFalseSharingBytes) RoundHeader {
  std::atomic<int64_t> round;
  Signature signature;
  /// Where the input is, if it was not copied into `tiny` or `small`.
  Address input_address;
  std::array<std::byte, 16> tiny;
  /// Where peers write the result of a fused all-reduce. If this is empty, they overwrite the staged input.
  alignas(kCacheLine) Address output_address;
  /// Whether this rank sends large blocks from ordinary memory.
  bool wants_kernel_copy;
  alignas(kCacheLine) std::array<std::byte, AlgorithmSelector::kMaxOneExchangeBytes> small;
};

/// A rank may run this many steps ahead of the ranks that read its messages.
constexpr int kSendBuffers = AlgorithmSelector::kStagingBuffers - 2;
constexpr int kReceiveBuffer = kSendBuffers;
constexpr int kScratchBuffer = kSendBuffers + 1;

/// One rank's messages to one neighbour.
struct PeerQueue {
  /// Says where to read one message of a collective.
  struct alignas(kCacheLine) MessageSlot {
    std::atomic<int64_t> number;
    Address address;
  };

  static constexpr int kFrames = 4;
  static constexpr int64_t kFrameBytes = 64 * kKiB;

  // Collectives.
  std::array<MessageSlot, kSendBuffers> slots;
  alignas(kFalseSharingBytes) std::atomic<int64_t> messages_read;
  /// Where the neighbour's block of a kernel copy lies, in this rank's own memory. The round's header publishes it.
  alignas(kFalseSharingBytes) const std::byte* ordinary_block;

  // Sends and receives.
  alignas(kFalseSharingBytes) std::atomic<int64_t> frames_written;
  alignas(kFalseSharingBytes) std::atomic<int64_t> frames_read;
  alignas(kFalseSharingBytes) std::array<std::array<std::byte, kFrameBytes>, kFrames> frames;
};

/// In memory, the block is followed by a PeerQueue for each rank of the host, and then by the staging buffers.
struct RankControlBlock {
  PeerQueue& peer_queue(int local_rank) { return reinterpret_cast<PeerQueue*>(this + 1)[local_rank]; }

  alignas(kFalseSharingBytes) FutexEvent event;
  /// Tells the owner to check for failures. Set by a rank of this host that has failed, and by the owner when it
  /// leaves.
  std::atomic<bool> alarm;

  // The last round that the owner has finished, and the last whose zero-copy inputs it has read.
  alignas(kFalseSharingBytes) std::atomic<int64_t> finished;
  alignas(kFalseSharingBytes) std::atomic<int64_t> has_read;
  bool kernel_copy_failed;
  /// How many of FusedAllReduce's barriers the owner has reached.
  alignas(kFalseSharingBytes) std::atomic<int64_t> local_barriers;
  /// On a host's first rank: the last round whose signature all hosts agree on.
  alignas(kFalseSharingBytes) std::atomic<int64_t> agreed;

  // The rank that the owner is waiting for, and when the owner last wrote that.
  alignas(kFalseSharingBytes) std::atomic<int> awaited;
  std::atomic<int64_t> awaited_at;

  /// Whether the owner has begun a call on its GPU that it has not yet seen finish.
  alignas(kFalseSharingBytes) std::atomic<bool> has_gpu_calls;

  ProcessMemory memory;
  std::atomic<bool> left;
  std::atomic<bool> failed;
  std::array<char, 1000> failure;
  /// How many ranks have unmapped this block.
  std::atomic<int> released;

  /// Two headers are enough: a rank enters a round only after all its neighbours have entered the one before.
  std::array<RoundHeader, 2> headers;
};

}  // namespace plait::comm
