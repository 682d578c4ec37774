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

std::optional<int> gpu_holding(const nb::ndarray<nb::ro>& array) {
  return array.device_type() == nb::device::cuda::value ? std::optional(array.device_id()) : std::nullopt;
}

std::string place_of(std::optional<int> gpu) { return gpu ? concat("cuda:", *gpu) : "the CPU"; }

}  // namespace

Stream callers_stream(int gpu) {
  const nb::object address = nb::module_::import_("plait.comm._arrays").attr("stream_on")(gpu);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how Python has it.
  return {.gpu = gpu, .cuda = reinterpret_cast<void*>(nb::cast<uintptr_t>(address))};
}

std::optional<int> HeldArrays::gpu() const { return arrays_.empty() ? std::nullopt : gpu_holding(arrays_.front()); }

comm::Output HeldArrays::elements_of_last(std::string_view operation, const char* name) const {
  const nb::ndarray<nb::ro>& array = arrays_.back();
  const std::optional<int> own_gpu = gpu_holding(array);
  require(own_gpu || array.device_type() == nb::device::cpu::value, operation, ": ", name,
          " must be on the CPU or an NVIDIA GPU");
  if (own_gpu != gpu())
    fail(operation, ": ", name, " must be on ", place_of(gpu()), " like the rest, got an array on ", place_of(own_gpu));
  require(is_contiguous(array), operation, ": ", name, " must be contiguous, in row-major order");
  const std::optional<DType> dtype = dtype_of(array.dtype());
  if (!dtype) fail<InvalidType>(operation, ": ", name, " must hold booleans, integers or real floats of up to 64 bits");
  return {const_cast<void*>(array.data()), static_cast<int64_t>(array.size()), *dtype};
}

comm::Input HeldArrays::input(std::string_view operation, const char* name, nb::handle array) {
  if (array.is_none() || !nb::try_cast(array, arrays_.emplace_back(), /*convert=*/false)) {
    const nb::object dtype = nb::getattr(array, "dtype", nb::none());
    fail<InvalidType>(operation, ": ", name, " must be an array of numbers that DLPack can share, got ",
                      nb::inst_name(array).c_str(), dtype.is_none() ? "" : concat(" of ", nb::str(dtype).c_str()));
  }
  return elements_of_last(operation, name);
}

comm::Output HeldArrays::output(std::string_view operation, const char* name, nb::handle array) {
  nb::ndarray<> writable;
  if (array.is_none() || !nb::try_cast(array, writable, /*convert=*/false)) {
    input(operation, name, array);
    fail(operation, ": ", name, " is read-only");
  }
  arrays_.emplace_back(writable);
  return elements_of_last(operation, name);
}

}  // namespace plait::python
