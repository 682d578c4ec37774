#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <optional>
#include <string>

#include "plait/core/dtype.h"

namespace plait::python {

namespace nb = nanobind;

void bind_core(nb::module_& module);
void bind_backend(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_comm(nb::module_& module);
void bind_parallel(nb::module_& module);
void bind_tables(nb::module_& module);
void bind_ranking(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_generate(nb::module_& module);
void bind_predictions(nb::module_& module);
void bind_tokenizers(nb::module_& module);
void bind_grammars(nb::module_& module);

/// A weight type by name, or nothing for "auto". `argument` is for the error.
std::optional<DType> parse_dtype(const char* argument, const std::string& name);
DType parse_any_dtype(std::string_view name);
std::optional<DType> dtype_of(nb::dlpack::dtype dtype);

/// Bytes that NumPy sees, and that keep `owner` alive.
nb::object as_bytes(void* data, int64_t size, std::shared_ptr<const void> owner);

inline void raise_pending_signal() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace plait::python
