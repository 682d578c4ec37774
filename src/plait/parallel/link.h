#pragma once

#include "plait/parallel/records.h"
#include "plait/parallel/window.h"

namespace plait::parallel {

/// Where one dispatch's pairs went and came from, which its combine retraces.
struct Route {
  int64_t exchange = 0;
  int64_t round = 0;

  // This rank's pairs. Sorted by expert, each has a slot for its result.
  std::vector<int32_t> experts;  // -1 if not sent.
  std::vector<int32_t> slots;
  std::vector<int32_t> first_slots;  // Of each expert, and then the end.

  // Those received.
  std::vector<int64_t> return_slots;  // Where each source wants its first result.
  std::vector<int32_t> bounds;        // 0, and then `Received::ends`.
  std::vector<int32_t> origin;
  std::vector<int64_t> counts;
  std::shared_ptr<std::byte> rows;
};

/// What dispatch and combine share.
struct Link {
  Link(comm::Communicator& comm, const ExchangeOptions& options)
      : comm(comm),
        options(options),
        rank(comm.rank()),
        ranks(comm.size()),
        local_experts(options.num_experts / ranks),
        records(options),
        windows(comm, options, records.bytes()) {}

  /// Waits for every neighbour to raise `flag_of(neighbour)`.
  void await_neighbours(std::string_view name, int64_t round, FunctionRef<const Flag&(int)> flag_of) const {
    comm::Session& session = comm::Session::of(comm);
    const auto is_missing = [&](int peer) {
      return peer != rank && flag_of(peer).round.load(std::memory_order_acquire) != round;
    };
    const auto awaited = [&] {
      const auto missing = std::ranges::find_if(session.group->locals(), is_missing);
      return missing != session.group->locals().end() ? *missing : comm::kNobody;
    };
    session.watch.await({name}, awaited, is_missing);
  }

  static inline std::atomic<int64_t> links_made = 0;

  /// Unlike its address, no later one has it.
  const int64_t serial = ++links_made;
  comm::Communicator& comm;
  const ExchangeOptions options;
  const int rank;
  const int ranks;
  const int64_t local_experts;
  const Records records;
  const Windows windows;
};

/// Messages to and from other hosts.
struct Mail {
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
