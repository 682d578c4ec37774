#pragma once

#include <map>
#include <tuple>

#include "plait/comm/collective/executor.h"
#include "plait/comm/collective/fused_all_reduce.h"
#include "plait/comm/collective/kernel_copy.h"
#include "plait/comm/collective/one_exchange.h"

namespace plait::comm {

/// Runs one group's collectives, for one thread at a time.
class Collectives {
 public:
  Collectives(Group& group, Watchdog& watchdog);

  /// Without `scratch`, the call uses a staging buffer.
  void run(const CallLayout& layout, std::byte* scratch = nullptr);

  /// Only compares the ranks' calls, whose buffers are in GPUs.
  void agree_for_gpus(const CallLayout& layout);

  /// A barrier whose timeout overrides the communicator's.
  void barrier(Seconds timeout);

  /// Gathers every rank's `own`. Ranks compare the signature `published`, of the call that the gather is part of.
  template <class T>
  std::vector<T> gather(const T& own, const Signature& published) {
    std::vector<T> all(group_.size());
    gather_bytes({all.data(), static_cast<int64_t>(all.size() * sizeof(T)), DType::uint8},
                 {&own, sizeof(T), DType::uint8}, published);
    return all;
  }

  /// Allocates now what `run` would otherwise allocate. Every rank calls this. Returns mappings of the neighbours'
  /// buffers, which the caller keeps.
  std::vector<std::shared_ptr<Mapping>> prepare(const CallLayout& layout);

 private:
  void call(std::string_view name, FunctionRef<void()> body);
  void gather_bytes(Output all, Input own, const Signature& published);
  void perform(const CallLayout& layout, const Signature& published, std::byte* scratch);
  void compare_counts(const CallLayout& layout, const Signature& published);
  const Schedule& schedule(const Signature& call);

  Group& group_;
  Watchdog& watchdog_;
  Rounds rounds_;
  OneExchange one_exchange_;
  FusedAllReduce fused_all_reduce_;
  KernelCopy kernel_copy_;
  Executor executor_;
  std::map<std::tuple<Algorithm, Operation, int>, Schedule> schedules_;
  std::vector<int64_t> counts_out_;
  std::vector<int64_t> counts_in_;
  CallLayout count_exchange_;
};

}  // namespace plait::comm
