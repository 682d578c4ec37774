#include "plait/comm/communicator_control.h"

#include <algorithm>

#include "plait/comm/communicator_impl.h"
#include "plait/comm/gpu/transfers.h"

namespace plait::comm {

CommunicatorControl::CommunicatorControl(Communicator& communicator)
    : communicator_(communicator), impl_(communicator.impl()) {}

Communicator CommunicatorControl::strict_copy() const {
  return impl_.split(0, 0, CommSettings({.strict = true, .algorithm = ""})).value();
}

int64_t CommunicatorControl::finished_rounds() const { return impl_.group->own_control_block().finished; }

Seconds CommunicatorControl::timeout() const { return impl_.watchdog.timeout(); }
void CommunicatorControl::set_timeout(Seconds timeout) const { impl_.watchdog.set_timeout(timeout); }

Work CommunicatorControl::start_barrier(Seconds timeout) const {
  return Work(impl_.sequencer.start([&collectives = impl_.collectives, timeout] { collectives.barrier(timeout); }));
}

void CommunicatorControl::set_yield_time(Seconds time) const { impl_.watchdog.set_yield_time(time); }

void CommunicatorControl::check_before_call(std::string_view call) const {
  impl_.watchdog.check_before_call({.name = call, .round = 0});
}

void CommunicatorControl::guard(FunctionRef<void()> body) const { impl_.watchdog.guard(body); }
void CommunicatorControl::stop_sends_and_receives() const { impl_.p2p.stop(); }

bool CommunicatorControl::is_local(int rank) const { return impl_.group->is_local(rank); }
int64_t CommunicatorControl::local_size() const { return std::ssize(impl_.group->locals()); }
int CommunicatorControl::cpu_sharers() const { return impl_.group->world()->cpu_sharers(); }

std::vector<std::shared_ptr<std::byte>> CommunicatorControl::allocate_shared(int64_t bytes) const {
  const Group& group = *impl_.group;
  Heap& heap = Heap::of_this_process();
  const auto own = std::static_pointer_cast<std::byte>(heap.allocate(bytes));
  const std::vector<HeapRange> ranges = gather_values(communicator_, heap.find({own.get(), 1}).range);
  std::vector<std::shared_ptr<std::byte>> memory(group.size());
  memory[group.rank()] = own;
  for (const int peer : group.locals()) {
    if (peer == group.rank()) continue;
    const std::shared_ptr<Mapping> mapping = group.map(peer, ranges[peer]);
    memory[peer] = {mapping, mapping->data()};
  }
  return memory;
}

void CommunicatorControl::await_local_ranks(std::string_view call, FunctionRef<bool(int)> is_missing) const {
  const std::vector<int>& locals = impl_.group->locals();
  const auto awaited = [&] {
    const auto missing = std::ranges::find_if(locals, is_missing);
    return missing != locals.end() ? *missing : kNobody;
  };
  impl_.watchdog.await({call}, awaited, is_missing);
}

void CommunicatorControl::notify(int rank) const { impl_.group->control_block(rank).event.notify(); }

int CommunicatorControl::usual_gpu() const {
  return impl_.group->topology().local_rank_of(impl_.group->rank()) % device_collectives().count_gpus();
}

Work CommunicatorControl::enqueue(const Call& call) const {
  const CallLayout layout(call, impl_.group->rank(), impl_.group->size());
  std::shared_ptr<WorkImpl> work;
  impl_.sequencer.run([&] { work = impl_.gpu_calls.enqueue(layout, communicator_.impl_); });
  return Work(work);
}

Work CommunicatorControl::enqueue_agreed(std::string_view name, FunctionRef<void()> agree,
                                         FunctionRef<void()> queue) const {
  return Work(impl_.gpu_link.watch(name, agree, queue, communicator_.impl_));
}

void CommunicatorControl::launch(const Call& call) const {
  const int rank = impl_.group->rank();
  const int ranks = impl_.group->size();
  impl_.gpu_link.launch(traits(call.operation).name, transfers_for(CallLayout(call, rank, ranks), rank, ranks));
}

}  // namespace plait::comm
