#pragma once

#include "plait/parallel/exchange_windows.h"
#include "plait/parallel/route.h"
#include "plait/parallel/token_format.h"

namespace plait::parallel {

/// What dispatch and combine share on CPUs.
struct ExchangeContext {
  ExchangeContext(comm::Communicator& comm, const ExchangeOptions& options)
      : comm(comm),
        options(options),
        rank(comm.rank()),
        ranks(comm.size()),
        local_experts(options.num_experts / ranks),
        format(options),
        windows(comm, options, format.bytes()) {}

  /// Waits for every neighbour to raise `flag_of(neighbour)`.
  void await_neighbours(std::string_view name, int64_t round, FunctionRef<const ReadyFlag&(int)> flag_of) const {
    comm::CommunicatorControl(comm).await_local_ranks(
        name, [&](int peer) { return peer != rank && flag_of(peer).round.load(std::memory_order_acquire) != round; });
  }

  const int64_t serial = next_exchange_serial();
  comm::Communicator& comm;
  const ExchangeOptions options;
  const int rank;
  const int ranks;
  const int64_t local_experts;
  const TokenFormat format;
  const ExchangeWindows windows;
};

/// Messages to and from other hosts.
struct RemoteMessages {
  void start(comm::Communicator& comm) {
    if (!sends.empty() || !recvs.empty())
      started.push_back(comm.start(std::exchange(sends, {}), std::exchange(recvs, {})));
  }

  void wait() {
    for (const comm::Work& work : std::exchange(started, {})) work.wait();
  }

  std::vector<comm::Send> sends;
  std::vector<comm::Recv> recvs;
  std::vector<comm::Work> started;
};

}  // namespace plait::parallel
