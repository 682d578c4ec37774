#pragma once

// How the stand-in for NCCL moves data between ranks: through memory that they all map.

#include <atomic>
#include <vector>

#include "plait/backend/cuda/nccl.h"
#include "plait/backend/interface/device_collectives.h"

namespace plait::stand_in {

constexpr int kMaxNcclRanks = 8;

/// What the ranks of one operation must agree on.
struct NcclSignature {
  bool operator==(const NcclSignature&) const = default;

  DeviceTransfer::Kind kind;
  size_t count;
  cuda::nccl::Type type;
  cuda::nccl::Op op = cuda::nccl::Op::sum;
  int root = 0;
  int64_t recording = 0;  // Which of the communicator's captured groups it is in, or 0.
};

struct NcclOperation {
  size_t in_bytes(int rank, int ranks) const;
  size_t out_bytes(int rank, int ranks) const;

  NcclSignature signature;
  const void* in;
  void* out;
  int peer = -1;  // For a message.
};

/// Starts as zeros, and takes memory only where it is written.
struct NcclBoard {
  struct Slot {
    std::atomic<int64_t> written;
    std::atomic<int64_t> read;
    NcclSignature signature;
    alignas(8) std::array<std::byte, 64 << 20> bytes;
  };

  std::array<std::atomic<int>, kMaxNcclRanks> gpus_plus_one;
  /// Each rank uses its two in turn. It cannot be two collectives ahead, as each waits for all ranks.
  std::array<std::array<Slot, 2>, kMaxNcclRanks> collectives;
  std::array<std::array<Slot, kMaxNcclRanks>, kMaxNcclRanks> messages;  // By sender and receiver.
};

/// One rank's side of the board.
class NcclTransfers {
 public:
  NcclTransfers(NcclBoard& board, int rank, int ranks) : board_(board), rank_(rank), ranks_(ranks) {}

  /// Does what it can of a group without waiting, and returns whether that has finished. Until then, it must be given
  /// the same group. Nothing is buffered, so a send lasts until its receive.
  bool attempt(const std::vector<NcclOperation>& group);

 private:
  enum class Progress : uint8_t { none, posted, finished };

  Progress collective(const NcclOperation& operation, Progress progress);
  Progress send(const NcclOperation& operation, Progress progress);
  Progress receive(const NcclOperation& operation);

  NcclBoard& board_;
  int rank_;
  int ranks_;
  int64_t finished_collectives_ = 0;
  const std::vector<NcclOperation>* group_ = nullptr;
  std::vector<Progress> progress_;
};

}  // namespace plait::stand_in
