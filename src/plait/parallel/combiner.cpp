#include "plait/parallel/combiner.h"

#include "plait/ops/checker.h"

namespace plait::parallel {

constexpr int64_t kTag = 2;  // Follows the dispatcher's tags.

void Combiner::send(const std::shared_ptr<const Route>& route, const Combine& call, Stream stream) {
  const ops::Checker check("combine");
  check.that(!route_, "the last one has not been received yet");
  check_combine(check, route.get(), call, context_.options, context_.serial);
  route_ = route;
  call_ = call;
  ++round_;
  ops::launch(stream, call.expert_out.size(), [&](const Backend& backend) {
    for (int step = 1; step < context_.ranks; ++step) send_to((context_.rank + step) % context_.ranks, backend);
  });
  messages_.start(context_.comm);
}

// An expert's rows from one source are consecutive on this rank, and so are their slots on the source.
void Combiner::send_to(int peer, const Backend& backend) {
  const bool is_local = context_.windows.is_local(peer);
  if (!is_local) {
    messages_.sends.push_back({std::span(&route_->round, 1), peer, kTag});
    expect_from(peer);
  }
  for (int64_t expert = 0, next = route_->return_slots[peer]; expert < context_.local_experts; ++expert) {
    const Interval rows{route_->bounds[expert * context_.ranks + peer],
                        route_->bounds[expert * context_.ranks + peer + 1]};
    const comm::Input run(call_.expert_out.address(rows.begin), rows.size() * context_.options.hidden,
                          context_.options.dtype);
    if (rows.empty()) continue;
    is_local ? backend.copy(slot(peer, next), run.data, run.bytes()) : messages_.sends.push_back({run, peer, kTag});
    next += rows.size();
  }
  if (!is_local) return;
  ReadyFlag& flag = context_.windows.combine_flag(peer, context_.rank, round_);
  flag.payload[0] = route_->round;
  context_.windows.raise(flag, peer, round_);
}

void Combiner::expect_from(int remote_peer) {
  messages_.recvs.push_back({std::span(flag_of(remote_peer).payload).first(1), remote_peer, kTag});
  for (int64_t index = 0; index < context_.local_experts; ++index) {
    const int32_t* first = &route_->first_slots[remote_peer * context_.local_experts + index];
    const comm::Output run(slot(context_.rank, first[0]), (first[1] - first[0]) * context_.options.hidden,
                           context_.options.dtype);
    if (run.count > 0) messages_.recvs.push_back({run, remote_peer, kTag});
  }
}

void Combiner::receive(Stream stream) {
  require(route_ != nullptr, "combine: nothing has been sent");
  messages_.wait();
  context_.await_neighbours("combine", round_, [&](int peer) -> const ReadyFlag& { return flag_of(peer); });
  for (int peer = 0; peer < context_.ranks; ++peer) {
    if (peer != context_.rank) compare_rounds(*route_, context_.rank, peer, flag_of(peer).payload[0]);
  }
  std::vector<const std::byte*> rows(route_->experts.size());
  for (int64_t pair = 0; pair < std::ssize(rows); ++pair) rows[pair] = result_of(pair);
  ops::launch(stream, call_.out.size() * context_.options.top_k, [&](const HostBackend& backend) {
    backend.sum_rows({rows, context_.options.dtype, call_.weights, call_.shared, call_.out});
  });
  route_.reset();
}

const std::byte* Combiner::result_of(int64_t pair) const {
  const int32_t expert = route_->experts[pair];
  if (expert < 0) return nullptr;
  if (expert / context_.local_experts != context_.rank) return slot(context_.rank, route_->slots[pair]);
  const int32_t first_row = route_->bounds[expert % context_.local_experts * context_.ranks + context_.rank];
  return call_.expert_out.address(first_row + route_->slots[pair] - route_->first_slots[expert]);
}

}  // namespace plait::parallel
