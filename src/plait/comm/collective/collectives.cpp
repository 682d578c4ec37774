#include "plait/comm/collective/collectives.h"

namespace plait::comm {

Collectives::Collectives(Group& group, Watchdog& watchdog)
    : group_(group),
      watchdog_(watchdog),
      rounds_(group, watchdog),
      one_exchange_(group, watchdog, rounds_),
      fused_all_reduce_(group, watchdog, rounds_),
      kernel_copy_(group, watchdog, rounds_),
      executor_(group, watchdog, rounds_.context()),
      counts_out_(group.size()),
      counts_in_(group.size()),
      count_exchange_({Operation::all_to_all, counts_in_, counts_out_}, group.rank(), group.size()) {}

[[gnu::always_inline]] inline void Collectives::call(std::string_view name, FunctionRef<void()> body) {
  rounds_.admit(name);
  watchdog_.guard(body);
}

void Collectives::run(const CallLayout& layout, std::byte* scratch) {
  const Signature& signature = layout.signature();
  call(traits(signature.operation).name, [&] {
    if (signature.count == Signature::kUneven) compare_counts(layout, signature);
    perform(layout, signature, scratch);
  });
}

void Collectives::agree_for_gpus(const CallLayout& layout) {
  Signature published = layout.signature();
  published.purpose = Signature::Purpose::run_on_gpu;
  call(traits(published.operation).name, [&] {
    if (published.count == Signature::kUneven) compare_counts(layout, published);
    rounds_.begin(published);
    rounds_.finish();
  });
}

void Collectives::barrier(Seconds timeout) {
  const CallLayout layout({}, group_.rank(), group_.size());
  rounds_.admit("barrier", timeout);
  watchdog_.guard([&] { perform(layout, layout.signature(), nullptr); });
}

void Collectives::gather_bytes(Output all, Input own, const Signature& published) {
  const CallLayout layout({Operation::all_gather, all, own}, group_.rank(), group_.size());
  using enum Signature::Purpose;
  const char* name = published.purpose == split ? "split" : published.purpose == plan ? "plan" : "connecting GPUs";
  call(name, [&] { perform(layout, published, nullptr); });
}

std::vector<std::shared_ptr<Mapping>> Collectives::prepare(const CallLayout& layout) {
  Signature published = layout.signature();
  for (const Signature& each : {published, count_exchange_.signature()}) {
    if (each.operation != Operation::barrier && !group_.selector().uses_one_exchange(each)) schedule(each);
  }
  published.purpose = Signature::Purpose::plan;
  Heap& heap = Heap::of_this_process();
  const auto ranges_of_rank =
      gather(std::array{heap.find(layout.input()).range, heap.find(layout.output()).range}, published);
  std::vector<std::shared_ptr<Mapping>> mappings;
  for (const int peer : group_.locals()) {
    for (const HeapRange range : ranges_of_rank[peer]) {
      if (peer != group_.rank() && range.size > 0) mappings.push_back(group_.map(peer, range));
    }
  }
  return mappings;
}

void Collectives::perform(const CallLayout& layout, const Signature& published, std::byte* scratch) {
  const Signature& signature = layout.signature();
  const bool moves_data = signature.count != 0;
  if (moves_data && group_.selector().uses_one_exchange(signature)) return one_exchange_.run(layout, published);
  if (moves_data && group_.selector().uses_fused_all_reduce(signature)) return fused_all_reduce_.run(layout);
  kernel_copy_.publish_input(layout);
  rounds_.begin(published);
  if (moves_data && !kernel_copy_.try_run(layout))
    executor_.run(schedule(signature), layout, scratch != nullptr ? scratch : group_.staging_buffer(kScratchBuffer));
  rounds_.finish();
}

// A rank that finds a difference stays out of the next round, so all ranks fail.
void Collectives::compare_counts(const CallLayout& layout, const Signature& published) {
  for (int peer = 0; peer < group_.size(); ++peer) counts_out_[peer] = layout.count_to(peer);
  perform(count_exchange_, published, nullptr);
  const int rank = group_.rank();
  for (int peer = 0; peer < group_.size(); ++peer) {
    const auto [theirs, own] = std::pair(counts_in_[peer], layout.count_from(peer));
    if (theirs == own) continue;
    watchdog_.fail(rounds_.context(), layout.signature().operation == Operation::all_to_all
                                          ? concat("the ranks disagree: rank ", peer, " sends ", theirs,
                                                   " elements to rank ", rank, ", which expects ", own)
                                          : concat("the ranks disagree: counts[", rank, "] is ", own, " on rank ", rank,
                                                   ", but ", theirs, " on rank ", peer));
  }
}

const Schedule& Collectives::schedule(const Signature& call) {
  const Algorithm algorithm = group_.selector().algorithm(call);
  const std::tuple key(algorithm, call.operation, call.root);
  const auto known = schedules_.find(key);
  if (known != schedules_.end()) return known->second;
  return schedules_.emplace(key, make_schedule(algorithm, call.operation, group_.topology(), group_.rank(), call.root))
      .first->second;
}

}  // namespace plait::comm
