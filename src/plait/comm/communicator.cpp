#include <algorithm>

#include "plait/comm/comm.h"
#include "plait/comm/communicator_control.h"
#include "plait/comm/communicator_impl.h"

namespace plait::comm {
namespace {

Work on_stream(const Stream& stream, FunctionRef<Work()> enqueue) {
  std::optional<Work> work;
  device_collectives().run({.gpu = stream.gpu, .cuda = stream.cuda.value_or(nullptr)}, [&] { work = enqueue(); });
  return std::move(work).value();
}

}  // namespace

/// A call that is checked, and kept to be run later.
class PlanImpl {
 public:
  PlanImpl(std::shared_ptr<CommunicatorImpl> owner, Call what)
      : communicator(std::move(owner)),
        call(std::move(what)),
        layout(call, communicator->group->rank(), communicator->group->size()) {}

  void run() const { communicator->collectives.run(layout, scratch); }

  const std::shared_ptr<CommunicatorImpl> communicator;
  const Call call;
  const CallLayout layout;
  std::byte* scratch = nullptr;
  std::vector<std::shared_ptr<Mapping>> neighbours_buffers;
};

void Work::wait() const { impl_->wait(); }
bool Work::done() const { return impl_->done(); }
int Work::source() const { return impl_->source(); }

void Plan::run() const {
  impl_->communicator->process.require_this_one("plan");
  impl_->communicator->sequencer.run([&] { impl_->run(); });
}

Work Plan::start() const {
  impl_->communicator->process.require_this_one("plan");
  return Work(impl_->communicator->sequencer.start([planned = impl_] { planned->run(); }));
}

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  Communicator taken(std::move(other));
  std::swap(impl_, taken.impl_);
  return *this;
}

Communicator::~Communicator() {
  if (impl_) impl_->leave();
}

CommunicatorImpl& Communicator::impl() const {
  require<Error>(impl_ != nullptr, "this communicator has been moved from");
  impl_->process.require_this_one("communicator");
  return *impl_;
}

int Communicator::rank() const { return impl().group->rank(); }
int Communicator::size() const { return impl().group->size(); }
const std::vector<std::vector<int>>& Communicator::hosts() const { return impl().group->topology().hosts(); }

void Communicator::run(const Call& call) {
  CommunicatorImpl& self = impl();
  const CallLayout layout(call, self.group->rank(), self.group->size());
  self.sequencer.run([&] { self.collectives.run(layout); });
}

Work Communicator::start(Call call) {
  impl();
  return Plan(std::make_shared<PlanImpl>(impl_, std::move(call))).start();
}

Plan Communicator::plan(Call call, std::optional<Output> scratch) {
  CommunicatorImpl& self = impl();
  const auto planned = std::make_shared<PlanImpl>(impl_, std::move(call));
  const CallLayout& layout = planned->layout;
  if (scratch) {
    check_elements("plan", "scratch", *scratch);
    const int64_t needed = self.group->selector().scratch_bytes(planned->call.operation, layout.longest_slice(size()));
    require(scratch->bytes() >= needed, "plan: scratch must have at least ", needed, " bytes, got ", scratch->bytes());
    planned->scratch = static_cast<std::byte*>(scratch->data);
    const std::span<const std::byte> used(planned->scratch, needed);
    require(!overlaps(used, layout.input()) && !overlaps(used, layout.output()),
            "plan: scratch must not overlap the input or the output");
  }
  self.sequencer.run([&] { planned->neighbours_buffers = self.collectives.prepare(layout); });
  return Plan(planned);
}

void Communicator::all_to_all(Output out, Input in, std::span<const int64_t> counts) {
  run(all_to_all_call(out, in, counts, rank(), size()));
}

void Communicator::send(Input in, int peer, int64_t tag) { batch_send_recv(std::array{Send{in, peer, tag}}, {}); }

int Communicator::recv(Output out, int peer, int64_t tag) {
  return impl().p2p.run({}, std::array{Recv{out, peer, tag}});
}

void Communicator::batch_send_recv(std::span<const Send> sends, std::span<const Recv> recvs) {
  impl().p2p.run(sends, recvs);
}

Work Communicator::start(std::span<const Send> sends, std::span<const Recv> recvs) {
  return Work(impl().p2p.start(sends, recvs, impl_));
}

Work Communicator::enqueue(const Call& call, const Stream& stream) {
  const CommunicatorControl control(*this);
  return on_stream(stream, [&] { return control.enqueue(call); });
}

Work Communicator::enqueue(std::span<const Send> sends, std::span<const Recv> recvs, const Stream& stream) {
  CommunicatorImpl& self = impl();
  return on_stream(stream, [&] {
    std::shared_ptr<WorkImpl> work;
    self.sequencer.run([&] { work = self.gpu_calls.enqueue(sends, recvs, impl_); });
    return Work(work);
  });
}

std::optional<Communicator> Communicator::split(std::optional<int64_t> color, int64_t key) {
  return impl().split(color, key, impl().group->settings());
}

std::optional<Communicator> CommunicatorImpl::split(std::optional<int64_t> color, int64_t key,
                                                    const CommSettings& settings) {
  struct SplitRequest {
    std::optional<int64_t> color;
    int64_t key = 0;
  };
  constexpr Signature kSplit{.purpose = Signature::Purpose::split};
  const Group& parent = *group;
  std::optional<Communicator> child;
  sequencer.run([&] {
    const std::vector<SplitRequest> requests = collectives.gather(SplitRequest{color, key}, kSplit);
    std::vector<int> members;
    for (int rank = 0; rank < parent.size(); ++rank) {
      if (color && requests[rank].color == color) members.push_back(rank);
    }
    std::ranges::stable_sort(members, {}, [&](int member) { return requests[member].key; });
    const auto rank = static_cast<int>(std::ranges::find(members, parent.rank()) - members.begin());
    std::vector<int> hosts(members.size());
    std::ranges::transform(members, hosts.begin(), [&](int member) { return parent.topology().host_of(member); });
    const Topology topology(hosts);

    std::shared_ptr<Mapping> control_block;
    RankAddress own;
    watchdog.guard([&] {
      if (!color) return;
      control_block = Group::make_control_block(settings, topology, rank);
      own = {parent.world_rank(parent.rank()), parent.world()->next_tag_space(), control_block->range()};
    });
    const std::vector<RankAddress> all = collectives.gather(own, kSplit);
    watchdog.guard([&] {
      if (!color) return;
      std::vector<RankAddress> rank_addresses(members.size());
      std::ranges::transform(members, rank_addresses.begin(), [&](int member) { return all[member]; });
      child = open(std::make_unique<Group>(parent.world(), settings, topology, rank, rank_addresses, control_block),
                   watchdog.timeout());
    });
    // A rank that could not open the new communicator cannot report that through the new one. It stays out of this
    // round of the parent instead, which makes the others fail.
    collectives.gather(0, kSplit);
  });
  return child;
}

SharedArray Communicator::empty(int64_t count, DType dtype) const {
  impl();
  SharedArray array{{&count, count, dtype}};
  check_elements("empty", "the array", array);
  array.owner = Heap::of_this_process().allocate(array.bytes());
  array.data = array.owner.get();
  return array;
}

void Communicator::close(bool wait) {
  if (!impl_ || !impl_->process.is_this_one()) return;
  if (wait && !impl_->sequencer.is_running_here()) impl_->sequencer.run([&] { impl_->gpu_calls.finish(); });
  impl_->leave();
}

void Communicator::abort(std::string_view reason) {
  CommunicatorImpl& self = impl();
  self.watchdog.broadcast_failure(concat("rank ", self.group->rank(), " aborted: ", reason));
  self.leave();
}

}  // namespace plait::comm
