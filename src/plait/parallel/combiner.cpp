#include "plait/parallel/combiner.h"

#include "plait/ops/checker.h"

namespace plait::parallel {

constexpr int64_t kTag = 2;  // After the dispatcher's.

void Combiner::check(const Route* route, const Combine& call) const {
  const ExchangeOptions& options = link_.options;
  const ops::Checker check("combine");
  check.that(!route_, "the last one has not been received yet");
  check.that(route != nullptr && route->exchange == link_.serial, "received must come from this exchange's dispatch");
  const int64_t tokens = std::ssize(route->experts) / options.top_k;
  check("expert_out", call.expert_out)
      .given()
      .of_type(options.dtype)
      .of_shape({route->bounds.back(), options.hidden})
      .contiguous();
  check("out", call.out).given();
  check.output("out", call.out, {tokens, options.hidden});
  check("weights", call.weights).floats().of_shape({tokens, options.top_k});
  check("shared", call.shared).floats().of_shape({tokens, options.hidden});
}

void Combiner::send(const std::shared_ptr<const Route>& route, const Combine& call, Stream stream) {
  check(route.get(), call);
  route_ = route;
  call_ = call;
  ++round_;
  ops::launch(stream, call.expert_out.size(), [&](const Backend& backend) {
    for (int step = 1; step < link_.ranks; ++step) send_to((link_.rank + step) % link_.ranks, backend);
  });
  mail_.start(link_.comm);
}

// An expert's rows from one source are neighbours here, and so are their slots there.
void Combiner::send_to(int peer, const Backend& backend) {
  const bool is_local = link_.windows.is_local(peer);
  if (!is_local) {
    mail_.sends.push_back({std::span(&route_->round, 1), peer, kTag});
    expect_from(peer);
  }
  for (int64_t expert = 0, next = route_->return_slots[peer]; expert < link_.local_experts; ++expert) {
    const Interval rows{route_->bounds[expert * link_.ranks + peer], route_->bounds[expert * link_.ranks + peer + 1]};
    const comm::Input run(call_.expert_out.address(rows.begin), rows.size() * link_.options.hidden,
                          link_.options.dtype);
    if (rows.empty()) continue;
    is_local ? backend.copy(slot(peer, next), run.data, run.bytes()) : mail_.sends.push_back({run, peer, kTag});
    next += rows.size();
  }
  if (!is_local) return;
  Flag& flag = link_.windows.combine_flag(peer, link_.rank, round_);
  flag.says[0] = route_->round;
  link_.windows.raise(flag, peer, round_);
}

void Combiner::expect_from(int remote_peer) {
  mail_.recvs.push_back({std::span(flag_of(remote_peer).says).first(1), remote_peer, kTag});
  for (int64_t index = 0; index < link_.local_experts; ++index) {
    const int32_t* first = &route_->first_slots[remote_peer * link_.local_experts + index];
    const comm::Output run(slot(link_.rank, first[0]), (first[1] - first[0]) * link_.options.hidden,
                           link_.options.dtype);
    if (run.count > 0) mail_.recvs.push_back({run, remote_peer, kTag});
  }
}

void Combiner::receive(Stream stream) {
  require(route_ != nullptr, "combine: nothing has been sent");
  mail_.wait();
  link_.await_neighbours("combine", round_, [&](int peer) -> const Flag& { return flag_of(peer); });
  for (int peer = 0; peer < link_.ranks; ++peer) {
    require<comm::CommError>(peer == link_.rank || flag_of(peer).says[0] == route_->round,
                             "combine: the ranks disagree: rank ", link_.rank, " combines dispatch ", route_->round,
                             ", but rank ", peer, " dispatch ", flag_of(peer).says[0]);
  }
  std::vector<const std::byte*> rows(route_->experts.size());
  for (int64_t pair = 0; pair < std::ssize(rows); ++pair) rows[pair] = result_of(pair);
  ops::launch(stream, call_.out.size() * link_.options.top_k, [&](const Backend& backend) {
    backend.sum_rows({rows, link_.options.dtype, call_.weights, call_.shared, call_.out});
  });
  route_.reset();
}

const std::byte* Combiner::result_of(int64_t pair) const {
  const int32_t expert = route_->experts[pair];
  if (expert < 0) return nullptr;
  if (expert / link_.local_experts != link_.rank) return slot(link_.rank, route_->slots[pair]);
  const int32_t first_row = route_->bounds[expert % link_.local_experts * link_.ranks + link_.rank];
  return call_.expert_out.address(first_row + route_->slots[pair] - route_->first_slots[expert]);
}

}  // namespace plait::parallel
