#pragma once

// What dispatch and combine work out on the host, whichever device holds the rows.

#include <vector>

#include "plait/ops/checker.h"
#include "plait/parallel/parallel.h"

namespace plait::parallel {

/// Where one dispatch's pairs (token, k) went and came from. The matching combine retraces this route.
struct Route {
  int64_t exchange = 0;
  int64_t round = 0;

  // This rank's pairs. Sorted by expert, each has a slot for its result.
  std::vector<int32_t> experts;  // -1 if not sent.
  std::vector<int32_t> slots;
  std::vector<int32_t> first_slots;  // Each expert's first slot, and then the end.

  // The pairs that this rank received.
  std::vector<int64_t> return_slots;  // Where each source wants its first result.
  std::vector<int32_t> bounds;        // 0, and then `Received::ends`.
  std::vector<int32_t> origin;
  std::vector<int64_t> counts;
  std::shared_ptr<std::byte> rows;  // On a CPU.
};

/// Identifies an exchange. A later exchange may reuse its address, but never its serial number.
int64_t next_exchange_serial();

/// Checks the call, and sorts this rank's pairs.
std::shared_ptr<Route> start_route(const ops::Checker& check, const Dispatch& call, const ExchangeOptions& options,
                                   int64_t exchange, int64_t round);
/// Makes room for the origins, once the route has its bounds and counts. The result lacks the rows and their scales.
Received received_by(const std::shared_ptr<Route>& route);

void check_combine(const ops::Checker& check, const Route* route, const Combine& call, const ExchangeOptions& options,
                   int64_t exchange);
/// Throws CommError unless the peer combines the same dispatch.
void compare_rounds(const Route& route, int rank, int peer, int64_t peers_round);

}  // namespace plait::parallel
