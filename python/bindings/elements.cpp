#include "elements.h"

#include "plait/core/check.h"

namespace plait::python {
namespace {

bool is_contiguous(const nb::ndarray<nb::ro>& array) {
  int64_t dense = 1;
  for (size_t axis = array.ndim(); axis-- > 0; dense *= static_cast<int64_t>(array.shape(axis))) {
    if (array.shape(axis) > 1 && array.stride(axis) != dense) return array.size() == 0;
  }
  return true;
}

comm::Output elements_of(std::string_view operation, const char* name, const nb::ndarray<nb::ro>& array) {
  require(array.device_type() == nb::device::cpu::value, operation, ": ", name, " must be on the CPU");
  require(is_contiguous(array), operation, ": ", name, " must be contiguous, in row-major order");
  const std::optional<DType> dtype = dtype_of(array.dtype());
  if (!dtype) fail<InvalidType>(operation, ": ", name, " must hold booleans, integers or real floats of up to 64 bits");
  return {const_cast<void*>(array.data()), static_cast<int64_t>(array.size()), *dtype};
}

}  // namespace

comm::Input HeldArrays::input(std::string_view operation, const char* name, nb::handle array) {
  if (array.is_none() || !nb::try_cast(array, arrays_.emplace_back(), /*convert=*/false)) {
    const nb::object dtype = nb::getattr(array, "dtype", nb::none());
    fail<InvalidType>(operation, ": ", name, " must be an array of numbers that DLPack can share, got ",
                      nb::inst_name(array).c_str(), dtype.is_none() ? "" : concat(" of ", nb::str(dtype).c_str()));
  }
  return elements_of(operation, name, arrays_.back());
}

comm::Output HeldArrays::output(std::string_view operation, const char* name, nb::handle array) {
  nb::ndarray<> writable;
  if (array.is_none() || !nb::try_cast(array, writable, /*convert=*/false)) {
    input(operation, name, array);
    fail(operation, ": ", name, " is read-only");
  }
  return elements_of(operation, name, arrays_.emplace_back(writable));
}

}  // namespace plait::python
