#pragma once

#include <nanobind/ndarray.h>

#include <vector>

#include "bindings.h"
#include "plait/comm/call.h"
#include "plait/core/tensor.h"

namespace plait::python {

/// The stream of this GPU on which the caller's framework queues its work.
Stream callers_stream(int gpu);

/// Takes arrays through DLPack, without a copy or a conversion, and keeps them alive. All must be on one device.
class HeldArrays {
 public:
  /// `operation` and `name` are for errors.
  comm::Input input(std::string_view operation, const char* name, nb::handle array);
  comm::Output output(std::string_view operation, const char* name, nb::handle array);

  /// The GPU that holds the arrays, if one does.
  std::optional<int> gpu() const;

 private:
  comm::Output elements_of_last(std::string_view operation, const char* name) const;

  std::vector<nb::ndarray<nb::ro>> arrays_;
};

}  // namespace plait::python
