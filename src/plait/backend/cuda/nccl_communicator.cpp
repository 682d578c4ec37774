#include "plait/backend/cuda/nccl_communicator.h"

#include <dlfcn.h>

#include <cstdlib>

#include "plait/backend/cuda/nccl.h"
#include "plait/backend/cuda/nccl_name.h"
#include "plait/backend/cuda/queue.h"
#include "plait/core/check.h"

namespace plait::cuda {
namespace {

class NcclLibrary {
  static void* open() {
    const char* named = std::getenv("PLAIT_NCCL_LIBRARY");
    void* library = dlopen(named != nullptr && *named != '\0' ? named : usual_nccl_library(), RTLD_NOW);
    if (library == nullptr)
      fail<Error>("NCCL cannot be loaded (install it, or set PLAIT_NCCL_LIBRARY to its path): ", dlerror());
    return library;
  }

  template <class Function>
  Function* find(const char* name) const {
    void* function = dlsym(library_, name);
    require<Error>(function != nullptr, "Plait needs NCCL 2.14 or later, but the library that was loaded lacks ", name);
    return reinterpret_cast<Function*>(function);
  }

  void* library_ = open();

 public:
  static const NcclLibrary& get() {
    static const NcclLibrary library;
    return library;
  }

  void check(nccl::Result result) const {
    if (result == nccl::Result::success || result == nccl::Result::in_progress) return;
    const std::string_view details = last_error(nullptr);
    fail<Error>("NCCL failed: ", error_string(result), details.empty() ? "" : ": ",
                details.substr(0, details.find('\n')));
  }

  nccl::GetErrorString* error_string = find<nccl::GetErrorString>("ncclGetErrorString");
  nccl::GetLastError* last_error = find<nccl::GetLastError>("ncclGetLastError");
  nccl::GetUniqueId* unique_id = find<nccl::GetUniqueId>("ncclGetUniqueId");
  nccl::CommInitRankConfig* init = find<nccl::CommInitRankConfig>("ncclCommInitRankConfig");
  nccl::CommGetAsyncError* state = find<nccl::CommGetAsyncError>("ncclCommGetAsyncError");
  nccl::CommAbort* abort = find<nccl::CommAbort>("ncclCommAbort");
  nccl::GroupStart* group_start = find<nccl::GroupStart>("ncclGroupStart");
  nccl::GroupEnd* group_end = find<nccl::GroupEnd>("ncclGroupEnd");
  nccl::AllReduce* all_reduce = find<nccl::AllReduce>("ncclAllReduce");
  nccl::Reduce* reduce = find<nccl::Reduce>("ncclReduce");
  nccl::ReduceScatter* reduce_scatter = find<nccl::ReduceScatter>("ncclReduceScatter");
  nccl::Broadcast* broadcast = find<nccl::Broadcast>("ncclBroadcast");
  nccl::AllGather* all_gather = find<nccl::AllGather>("ncclAllGather");
  nccl::Send* send = find<nccl::Send>("ncclSend");
  nccl::Recv* recv = find<nccl::Recv>("ncclRecv");
};

std::optional<nccl::Type> nccl_type(DType dtype) {
  switch (dtype) {
    case DType::int8: return nccl::Type::int8;
    case DType::boolean:
    case DType::uint8: return nccl::Type::uint8;
    case DType::int32: return nccl::Type::int32;
    case DType::uint32: return nccl::Type::uint32;
    case DType::int64: return nccl::Type::int64;
    case DType::uint64: return nccl::Type::uint64;
    case DType::f16: return nccl::Type::f16;
    case DType::f32: return nccl::Type::f32;
    case DType::f64: return nccl::Type::f64;
    case DType::bf16: return nccl::Type::bf16;
    default: return {};
  }
}

std::optional<nccl::Op> nccl_op(DType dtype, ReduceOp op) {
  const bool is_boolean = dtype == DType::boolean;
  switch (op) {
    case ReduceOp::sum: return is_boolean ? nccl::Op::max : nccl::Op::sum;
    case ReduceOp::prod: return is_boolean ? nccl::Op::min : nccl::Op::prod;
    case ReduceOp::max: return nccl::Op::max;
    case ReduceOp::min: return nccl::Op::min;
    case ReduceOp::avg: return nccl::Op::avg;
    default: return {};
  }
}

/// It is in NCCL's nonblocking mode, the only one in which it can be aborted while it connects to a rank that has died.
class NcclCommunicator final : public DeviceCommunicator {
 public:
  NcclCommunicator(const Id& id, int rank, int ranks) {
    nccl::Config config{.blocking = 0};
    library_.check(library_.init(&comm_, ranks, {id}, rank, &config));
  }

  // ncclCommDestroy would wait for the other ranks.
  ~NcclCommunicator() override {
    const CaptureModeGuard guard;
    library_.abort(comm_);
  }

  void start(std::span<const DeviceTransfer> transfers) override {
    library_.check(library_.group_start());
    try {
      for (const DeviceTransfer& transfer : transfers) library_.check(add_to_group(transfer));
    } catch (...) {
      library_.group_end();  // An open group would swallow this thread's later calls, PyTorch's too.
      throw;
    }
    library_.check(library_.group_end());
  }

  bool is_ready() override {
    nccl::Result state{};
    library_.check(library_.state(comm_, &state));
    library_.check(state);
    return state == nccl::Result::success;
  }

 private:
  nccl::Result add_to_group(const DeviceTransfer& transfer) const {
    using enum DeviceTransfer::Kind;
    const auto& [kind, in, out, count, peer, dtype, reduction] = transfer;
    const nccl::Type type = nccl_type(dtype).value();
    const nccl::Op op = nccl_op(dtype, reduction).value();
    cudaStream_t stream = current_stream();
    switch (kind) {
      case all_reduce: return library_.all_reduce(in, out, count, type, op, comm_, stream);
      case reduce: return library_.reduce(in, out, count, type, op, peer, comm_, stream);
      case reduce_scatter: return library_.reduce_scatter(in, out, count, type, op, comm_, stream);
      case broadcast: return library_.broadcast(in, out, count, type, peer, comm_, stream);
      case all_gather: return library_.all_gather(in, out, count, type, comm_, stream);
      case send: return library_.send(in, count, type, peer, comm_, stream);
      default: return library_.recv(out, count, type, peer, comm_, stream);
    }
  }

  const NcclLibrary& library_ = NcclLibrary::get();
  nccl::Comm comm_ = nullptr;
};

}  // namespace

bool nccl_can_reduce(DType dtype, ReduceOp op) { return nccl_type(dtype) && nccl_op(dtype, op); }

DeviceCommunicator::Id make_nccl_id() {
  nccl::UniqueId id{};
  NcclLibrary::get().check(NcclLibrary::get().unique_id(&id));
  return id.bytes;
}

std::unique_ptr<DeviceCommunicator> connect_nccl(const DeviceCommunicator::Id& id, int rank, int ranks) {
  return std::make_unique<NcclCommunicator>(id, rank, ranks);
}

}  // namespace plait::cuda
