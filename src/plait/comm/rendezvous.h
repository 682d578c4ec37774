#pragma once

#include "plait/comm/comm.h"
#include "plait/comm/transports/transport.h"

namespace plait::comm {

/// Joins all ranks of a transport. Those that can reach each other's sockets are on one host.
Communicator join(std::unique_ptr<Transport> transport, const Options& options);

}  // namespace plait::comm
