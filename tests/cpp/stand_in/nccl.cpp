// NCCL's functions, for ranks that are threads or processes of one host. They insist on the rules of NCCL's manual. As
// between the GPUs of a host, nothing here notices that a rank has died.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "nccl_transfers.h"
#include "plait/core/export.h"
#include "stand_in.h"

namespace plait::cuda::nccl {

using stand_in::insist;
using stand_in::NcclBoard;
using stand_in::NcclOperation;
using Operations = std::vector<NcclOperation>;

struct Communicator {
  /// What the work in streams and graphs keeps alive.
  struct Shared {
    std::shared_ptr<NcclBoard> board;
    stand_in::NcclTransfers transfers;
    std::atomic<bool> aborted = false;
  };

  int rank;
  int ranks;
  std::shared_ptr<Shared> shared;
  std::shared_ptr<int64_t> recordings = std::make_shared<int64_t>();  // Graphs keep a copy of the pointer.
  /// Until this has returned success, the communicator is busy.
  std::function<Result()> under_way;
  std::mutex in_use;
};

namespace {

struct OpenGroup {
  int depth = 0;
  Comm comm = nullptr;
  cudaStream_t stream = nullptr;
  Operations operations;
};

thread_local OpenGroup open_group;

std::unique_lock<std::mutex> use_alone(Comm comm) {
  std::unique_lock lock(comm->in_use, std::try_to_lock);
  insist(lock.owns_lock(), "one thread at a time uses an NCCL communicator");
  return lock;
}

void check_buffers(const NcclOperation& operation, int rank, int ranks) {
  const auto in = reinterpret_cast<uintptr_t>(operation.in);
  const auto out = reinterpret_cast<uintptr_t>(operation.out);
  const size_t in_bytes = operation.in_bytes(rank, ranks);
  const size_t out_bytes = operation.out_bytes(rank, ranks);
  insist((in != 0 || in_bytes == 0) && (out != 0 || out_bytes == 0), "NCCL gets no null buffer");
  const bool overlap = std::max(in, out) < std::min(in + in_bytes, out + out_bytes);
  const bool in_place = in_bytes < out_bytes   ? in == out + rank * in_bytes
                        : out_bytes < in_bytes ? out == in + rank * out_bytes
                                               : in == out;
  insist(!overlap || in_place, "NCCL's buffers overlap only in place");
}

Result launch_group(OpenGroup group) {
  Comm comm = group.comm;
  const auto lock = use_alone(comm);
  insist(!comm->under_way, "a nonblocking NCCL communicator is polled until it is ready, before its next call");
  const bool is_recorded = stand_in::is_recording(group.stream);
  const int64_t recording = is_recorded ? ++*comm->recordings : 0;
  std::vector<const void*> buffers;
  int unmatched_to_self = 0;
  for (NcclOperation& operation : group.operations) {
    check_buffers(operation, comm->rank, comm->ranks);
    operation.signature.recording = recording;
    buffers.insert(buffers.end(), {operation.in, operation.out});
    if (operation.peer == comm->rank) unmatched_to_self += operation.in != nullptr ? 1 : -1;
  }
  insist(unmatched_to_self == 0, "a rank's send to itself is in one group with its receive");

  const auto attempt = [shared = comm->shared, operations = std::make_shared<Operations>(std::move(group.operations)),
                        held_by_graph = is_recorded ? comm->recordings : nullptr] {
    return shared->aborted || shared->transfers.attempt(*operations);
  };
  if (stand_in::runs_at_once(group.stream)) {
    comm->under_way = [attempt, stream = group.stream] {
      bool finished = false;
      stand_in::enqueue(stream, {}, [&] { finished = attempt(); });
      return finished ? Result::success : Result::in_progress;
    };
  } else {
    stand_in::enqueue_attempts(group.stream, std::as_bytes(std::span(buffers)), attempt);
    comm->under_way = [] { return Result::success; };
  }
  return Result::in_progress;
}

Result add_operation(const NcclOperation& operation, Comm comm, cudaStream_t stream) {
  const int other = std::max(operation.peer, operation.signature.root);
  if (other < 0 || other >= comm->ranks) return Result::invalid_argument;
  insist(open_group.comm == nullptr || (open_group.comm == comm && open_group.stream == stream),
         "a group has one NCCL communicator and one stream");
  open_group.comm = comm;
  open_group.stream = stream;
  open_group.operations.push_back(operation);
  return open_group.depth > 0 ? Result::success : launch_group(std::exchange(open_group, {}));
}

Result await_ranks(const NcclBoard& board, int ranks) {
  std::set<int> gpus;
  for (int rank = 0; rank < ranks; ++rank) gpus.insert(board.gpus_plus_one[rank]);
  return gpus.contains(0) ? Result::in_progress : std::ssize(gpus) == ranks ? Result::success : Result::invalid_usage;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
extern "C" {

using enum DeviceTransfer::Kind;

PLAIT_API const char* ncclGetErrorString(Result /*result*/) { return "the stand-in refused"; }
PLAIT_API const char* ncclGetLastError(Comm /*comm*/) { return ""; }

PLAIT_API Result ncclGetUniqueId(UniqueId* id) {
  const int file = memfd_create("nccl", MFD_CLOEXEC);
  insist(file >= 0 && ftruncate(file, sizeof(NcclBoard)) == 0, "shared memory can be made");
  std::snprintf(id->bytes.data(), id->bytes.size(), "/proc/%d/fd/%d", getpid(), file);
  return Result::success;
}

PLAIT_API Result ncclCommInitRankConfig(Comm* comm, int ranks, UniqueId id, int rank, Config* config) {
  if (config->magic != Config::kMagic || rank < 0 || rank >= ranks) return Result::invalid_argument;
  insist(config->blocking == 0, "an NCCL communicator that may be aborted is nonblocking");
  insist(ranks <= stand_in::kMaxNcclRanks, "NCCL has at most 8 ranks");
  const int file = open(id.bytes.data(), O_RDWR | O_CLOEXEC);
  void* memory = mmap(nullptr, sizeof(NcclBoard), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (memory == MAP_FAILED) return Result::invalid_argument;
  const std::shared_ptr<NcclBoard> board(static_cast<NcclBoard*>(memory),
                                         [](NcclBoard* mapped) { munmap(mapped, sizeof(NcclBoard)); });
  int gpu = 0;
  cudaGetDevice(&gpu);
  board->gpus_plus_one[rank] = gpu + 1;
  *comm = new Communicator{rank, ranks,
                           std::make_shared<Communicator::Shared>(board, stand_in::NcclTransfers(*board, rank, ranks))};
  (*comm)->under_way = [=] { return await_ranks(*board, ranks); };
  return Result::in_progress;
}

PLAIT_API Result ncclCommGetAsyncError(Comm comm, Result* state) {
  const auto lock = use_alone(comm);
  *state = comm->under_way ? comm->under_way() : Result::success;
  if (*state == Result::success) comm->under_way = nullptr;
  return Result::success;
}

PLAIT_API Result ncclCommAbort(Comm comm) {
  use_alone(comm).unlock();
  comm->shared->aborted = true;
  while (comm->recordings.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  delete comm;
  return Result::success;
}

PLAIT_API Result ncclGroupStart() {
  ++open_group.depth;
  return Result::success;
}

PLAIT_API Result ncclGroupEnd() {
  if (open_group.depth == 0) return Result::invalid_usage;
  return --open_group.depth > 0 || open_group.comm == nullptr ? Result::success
                                                              : launch_group(std::exchange(open_group, {}));
}

PLAIT_API Result ncclAllReduce(const void* in, void* out, size_t count, Type type, Op op, Comm comm,
                               cudaStream_t stream) {
  return add_operation({{all_reduce, count, type, op}, in, out}, comm, stream);
}

PLAIT_API Result ncclReduce(const void* in, void* out, size_t count, Type type, Op op, int root, Comm comm,
                            cudaStream_t stream) {
  return add_operation({{reduce, count, type, op, root}, in, out}, comm, stream);
}

PLAIT_API Result ncclReduceScatter(const void* in, void* out, size_t count, Type type, Op op, Comm comm,
                                   cudaStream_t stream) {
  return add_operation({{reduce_scatter, count, type, op}, in, out}, comm, stream);
}

PLAIT_API Result ncclBroadcast(const void* in, void* out, size_t count, Type type, int root, Comm comm,
                               cudaStream_t stream) {
  return add_operation({{broadcast, count, type, Op::sum, root}, in, out}, comm, stream);
}

PLAIT_API Result ncclAllGather(const void* in, void* out, size_t count, Type type, Comm comm, cudaStream_t stream) {
  return add_operation({{all_gather, count, type}, in, out}, comm, stream);
}

PLAIT_API Result ncclSend(const void* in, size_t count, Type type, int peer, Comm comm, cudaStream_t stream) {
  return add_operation({{send, count, type}, in, nullptr, peer}, comm, stream);
}

PLAIT_API Result ncclRecv(void* out, size_t count, Type type, int peer, Comm comm, cudaStream_t stream) {
  return add_operation({{receive, count, type}, nullptr, out, peer}, comm, stream);
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace plait::cuda::nccl
