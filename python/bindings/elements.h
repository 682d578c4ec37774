#pragma once

#include <nanobind/ndarray.h>

#include <vector>

#include "bindings.h"
#include "plait/comm/call.h"

namespace plait::python {

/// Takes arrays through DLPack, without a copy or a conversion, and keeps them alive.
class HeldArrays {
 public:
  /// `operation` and `name` are for errors.
  comm::Input input(std::string_view operation, const char* name, nb::handle array);
  comm::Output output(std::string_view operation, const char* name, nb::handle array);

 private:
  std::vector<nb::ndarray<nb::ro>> arrays_;
};

}  // namespace plait::python
