#include "plait/comm/gpu/gpu_calls.h"

#include <map>

#include "plait/comm/gpu/transfers.h"

namespace plait::comm {

void GpuCalls::check_stream(std::string_view name) const {
  const int gpu = device_collectives().current_gpu();
  require(gpu_.value_or(gpu) == gpu, name, ": the arrays must be on cuda:", gpu_.value_or(gpu),
          " like those of this communicator's earlier calls, got cuda:", gpu);
  require(!device_collectives().is_capturing(), name,
          ": the ranks compare each call on their hosts, so no CUDA graph can capture it");
}

void GpuCalls::connect_once() {
  if (gpu_) return;
  struct Arrival {
    DeviceCommunicator::Id id{};
    std::array<char, 32> bus_id{};
    int gpus = 0;
  } own;
  const DeviceCollectives& device = device_collectives();
  if (group_.rank() == 0) own.id = device.make_id();
  device.bus_id().copy(own.bus_id.data(), own.bus_id.size() - 1);
  own.gpus = device.count_gpus();
  const std::vector<Arrival> all = collectives_.gather(own, {.purpose = Signature::Purpose::connect_gpus});
  std::map<std::pair<int, std::string_view>, int> users;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const auto [user, is_first] = users.try_emplace({group_.topology().host_of(rank), all[rank].bus_id.data()}, rank);
    if (is_first) continue;
    const int64_t ranks = std::ssize(group_.topology().hosts()[group_.topology().host_of(rank)]);
    const int gpus = all[rank].gpus;
    watchdog_.fail({"connecting GPUs"},
                   concat("each rank needs a GPU of its own, but ranks ", user->second, " and ", rank,
                          " both use the one at ", all[rank].bus_id.data(),
                          gpus < ranks ? concat("; their host has ", ranks, " ranks, and the driver finds ", gpus,
                                                gpus == 1 ? " GPU" : " GPUs")
                                       : ""));
  }
  link_.connect(all.front().id);
  gpu_ = device.current_gpu();
}

std::shared_ptr<WorkImpl> GpuCalls::enqueue(const CallLayout& layout, std::shared_ptr<void> owner) {
  const Signature& call = layout.signature();
  const std::string_view name = traits(call.operation).name;
  require(call.operation != Operation::barrier, "barrier: it has no buffers, so it cannot be queued on a GPU");
  if (traits(call.operation).reduces) {
    require<InvalidType>(device_collectives().can_reduce(call.dtype, call.op), name, ": op ", name_of(call.op), " of ",
                         call.dtype, " is not supported on a GPU");
    const bool rounds = is_float(call.dtype) || call.dtype == DType::f64;
    require(group_.settings().strict != true || !rounds, name,
            ": a strict communicator cannot reduce floats on a GPU, where NCCL chooses the order");
  }
  check_stream(name);
  const auto agree = [&] {
    collectives_.agree_for_gpus(layout);
    connect_once();
  };
  const auto queue = [&] { link_.launch(name, transfers_for(layout, group_.rank(), group_.size())); };
  return link_.watch(name, agree, queue, std::move(owner));
}

std::shared_ptr<WorkImpl> GpuCalls::enqueue(std::span<const Send> sends, std::span<const Recv> recvs,
                                            std::shared_ptr<void> owner) {
  P2pBatch batch = p2p_.make_batch(sends, recvs);
  const std::string_view name = batch.name();
  for (P2pBatch::Item& item : batch.items) {
    require(item.tag == 0 && item.peer != kAnyRank, name,
            ": GPUs match messages by their peer and their order alone, so each needs a peer, and tag 0");
    item.on_gpu = true;
  }
  check_stream(name);
  const auto agree = [&] {
    p2p_.run(batch);
    connect_once();
  };
  const auto queue = [&] {
    std::vector<DeviceTransfer> transfers;
    for (const P2pBatch::Item& item : batch.items) {
      const auto kind = item.sending ? DeviceTransfer::Kind::send : DeviceTransfer::Kind::receive;
      const Output& elements = item.elements;
      if (elements.count > 0) transfers.push_back({kind, elements.data, elements.data, elements.bytes(), item.peer});
    }
    link_.launch(name, transfers);
  };
  return link_.watch(name, agree, queue, std::move(owner));
}

void GpuCalls::finish() {
  if (!gpu_) return;
  try {
    link_.finish();
    // What a finished call has sent to another host may still be waiting in this one.
    if (!group_.topology().one_host()) collectives_.barrier(watchdog_.timeout());
  } catch (const CommError&) {  // NOLINT(bugprone-empty-catch): the calls' own waits report it.
  }
}

}  // namespace plait::comm
