#pragma once

#include "bindings.h"
#include "plait/comm/transports/transport.h"

namespace plait::python {

/// A transport whose methods are those of a Python object. Python gets each transfer as `_native.Transfer`.
std::unique_ptr<comm::Transport> wrap_transport(nb::object transport);

void bind_transfer(nb::module_& module);

}  // namespace plait::python
