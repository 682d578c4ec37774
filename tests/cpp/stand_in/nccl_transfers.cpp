#include "nccl_transfers.h"

#include <csignal>
#include <cstring>
#include <set>

#include "plait/backend/cuda/kernels/views.h"
#include "stand_in.h"

namespace plait::stand_in {
namespace {

using TransferKind = DeviceTransfer::Kind;

template <class Visit>
auto visit_nccl_type(cuda::nccl::Type type, const Visit& visit) {
  using enum cuda::nccl::Type;
  switch (type) {
    case int8: return visit(int8_t{});
    case uint8: return visit(uint8_t{});
    case int32: return visit(int32_t{});
    case uint32: return visit(uint32_t{});
    case int64: return visit(int64_t{});
    case uint64: return visit(uint64_t{});
    case f16: return visit(cuda::F16{});
    case f32: return visit(float{});
    case f64: return visit(double{});
    default: return visit(cuda::Bf16{});
  }
}

size_t block_bytes(const NcclSignature& call) {
  return call.count * visit_nccl_type(call.type, [](auto element) { return sizeof element; });
}

/// NCCL promises no order, so this takes the ranks last to first, unlike the host.
template <class T>
T reduce_across_ranks(cuda::nccl::Op op, int ranks, FunctionRef<T(int)> value_of) {
  using enum cuda::nccl::Op;
  T total = value_of(ranks - 1);
  for (int rank = ranks - 2; rank >= 0; --rank) {
    const T value = value_of(rank);
    total = op == prod  ? total * value
            : op == max ? std::max(total, value)
            : op == min ? std::min(total, value)
                        : total + value;
  }
  return op == avg ? total / static_cast<T>(ranks) : total;
}

void reduce_inputs(const NcclSignature& call, std::span<const std::byte* const> inputs, void* out) {
  const auto ranks = static_cast<int>(inputs.size());
  visit_nccl_type(call.type, [&]<class T>(T) {
    for (size_t i = 0; i < call.count; ++i) {
      const auto value_of = [&](int rank) { return reinterpret_cast<const T*>(inputs[rank])[i]; };
      if constexpr (std::is_arithmetic_v<T>) {
        static_cast<T*>(out)[i] = reduce_across_ranks<T>(call.op, ranks, value_of);
      } else {
        const auto total =
            reduce_across_ranks<float>(call.op, ranks, [&](int rank) { return cuda::widened(value_of(rank)); });
        static_cast<T*>(out)[i] = T{static_cast<uint16_t>(cuda::narrow_pair<T>(total, 0))};
      }
    }
  });
}

void post(NcclBoard::Slot& slot, const NcclSignature& signature, const void* in, size_t bytes, int64_t number) {
  insist(bytes <= slot.bytes.size(), "NCCL is given at most 64 MiB at once");
  slot.signature = signature;
  if (bytes > 0) std::memcpy(slot.bytes.data(), in, bytes);
  slot.written = number;
}

/// What a send and its receive must agree on.
NcclSignature as_message(const NcclSignature& call) {
  return {.kind = TransferKind::send, .count = call.count, .type = call.type, .recording = call.recording > 0 ? 1 : 0};
}

}  // namespace

size_t NcclOperation::in_bytes(int rank, int ranks) const {
  const TransferKind kind = signature.kind;
  if (kind == TransferKind::receive || (kind == TransferKind::broadcast && rank != signature.root)) return 0;
  return block_bytes(signature) * (kind == TransferKind::reduce_scatter ? ranks : 1);
}

size_t NcclOperation::out_bytes(int rank, int ranks) const {
  const TransferKind kind = signature.kind;
  if (kind == TransferKind::send || (kind == TransferKind::reduce && rank != signature.root)) return 0;
  return block_bytes(signature) * (kind == TransferKind::all_gather ? ranks : 1);
}

bool NcclTransfers::attempt(const std::vector<NcclOperation>& group) {
  insist(group_ == nullptr || group_ == &group, "the groups of an NCCL communicator run one after another");
  if (setting("STAND_IN_NCCL_STALLS", 0) != 0) return false;
  group_ = &group;
  progress_.resize(group.size());
  // Collectives keep their order, as do the messages in one direction between two ranks.
  std::set<std::pair<int, bool>> waiting;
  for (size_t index = 0; index < group.size(); ++index) {
    const NcclOperation& operation = group[index];
    const bool sends = operation.signature.kind == TransferKind::send;
    Progress& progress = progress_[index];
    if (progress == Progress::finished || waiting.contains({operation.peer, sends})) continue;
    progress = operation.peer < 0 ? collective(operation, progress)
               : sends            ? send(operation, progress)
                                  : receive(operation);
    if (progress != Progress::finished) waiting.emplace(operation.peer, sends);
  }
  if (!waiting.empty()) return false;
  group_ = nullptr;
  progress_.clear();
  return true;
}

NcclTransfers::Progress NcclTransfers::collective(const NcclOperation& operation, Progress progress) {
  const NcclSignature& call = operation.signature;
  const int64_t number = finished_collectives_ + 1;
  const auto slot_of = [&](int rank) -> NcclBoard::Slot& { return board_.collectives[rank][number % 2]; };
  if (rank_ == ranks_ - 1 && number == setting("STAND_IN_NCCL_LAST_RANK_DIES_IN", 0)) std::raise(SIGKILL);
  if (progress == Progress::none) post(slot_of(rank_), call, operation.in, operation.in_bytes(rank_, ranks_), number);

  const size_t block = block_bytes(call);
  std::vector<const std::byte*> inputs;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (slot_of(rank).written != number) return Progress::posted;
    insist(slot_of(rank).signature.recording == call.recording, "all ranks replay graphs that they captured together");
    insist(slot_of(rank).signature == call, "all ranks give NCCL the same collectives in the same order");
    inputs.push_back(slot_of(rank).bytes.data() + (call.kind == TransferKind::reduce_scatter ? rank_ * block : 0));
  }
  auto* out = static_cast<std::byte*>(operation.out);
  if (call.kind == TransferKind::broadcast) {
    std::memcpy(out, inputs[call.root], block);
  } else if (call.kind == TransferKind::all_gather) {
    for (int rank = 0; rank < ranks_; ++rank) std::memcpy(out + rank * block, inputs[rank], block);
  } else if (operation.out_bytes(rank_, ranks_) > 0) {
    reduce_inputs(call, inputs, out);
  }
  ++finished_collectives_;
  return Progress::finished;
}

NcclTransfers::Progress NcclTransfers::send(const NcclOperation& operation, Progress progress) {
  NcclBoard::Slot& slot = board_.messages[rank_][operation.peer];
  if (progress == Progress::none)
    post(slot, as_message(operation.signature), operation.in, block_bytes(operation.signature), slot.written + 1);
  return slot.read == slot.written ? Progress::finished : Progress::posted;
}

NcclTransfers::Progress NcclTransfers::receive(const NcclOperation& operation) {
  NcclBoard::Slot& slot = board_.messages[operation.peer][rank_];
  if (slot.read == slot.written) return Progress::none;
  insist(slot.signature == as_message(operation.signature),
         "a send and its receive have the same count and type, and both or neither are captured");
  std::memcpy(operation.out, slot.bytes.data(), block_bytes(operation.signature));
  ++slot.read;
  return Progress::finished;
}

}  // namespace plait::stand_in
