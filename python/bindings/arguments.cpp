#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include "plait/core/check.h"

namespace plait::python {
namespace {

std::string class_name(nb::handle value) { return nb::inst_name(value).c_str(); }

/// Read-only arrays come only in DLPack's versioned form.
const nb::dlpack::dltensor* tensor_in(nb::handle capsule) {
  struct Versioned {
    std::array<uint32_t, 2> version;
    void* context;
    void* deleter;
    uint64_t flags;
    nb::dlpack::dltensor tensor;
  };
  const bool versioned = PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0;
  const void* pointer = PyCapsule_GetPointer(capsule.ptr(), versioned ? "dltensor_versioned" : "dltensor");
  if (pointer == nullptr) throw nb::python_error();
  return versioned ? &static_cast<const Versioned*>(pointer)->tensor
                   : static_cast<const nb::dlpack::dltensor*>(pointer);
}

/// Fills `view` through DLPack's C interface, which takes a tenth of a capsule's time. Returns false if the value's
/// class lacks that, as PyTorch's does before 2.10, or if the value is not a plain tensor.
bool view_directly(nb::handle value, nb::dlpack::dltensor& view) {
  struct ExchangeApi {
    std::array<uint32_t, 2> version;
    std::array<void*, 4> other_entries;
    int (*view_of)(void* object, nb::dlpack::dltensor* out);
  };
  static PyObject* const kApiName = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  static PyObject* const kIsNegated = PyUnicode_InternFromString("is_neg");
  const nb::object capsule = nb::getattr(value.type(), kApiName, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return false;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  // A view such as `z.conj().imag` has its sign in a flag, which DLPack drops.
  const bool is_plain = api->version[0] == 1 && api->view_of != nullptr &&
                        nb::steal(PyObject_CallMethodNoArgs(value.ptr(), kIsNegated)).ptr() == Py_False &&
                        api->view_of(value.ptr(), &view) == 0 && view.data != nullptr;
  PyErr_Clear();
  return is_plain;
}

}  // namespace

nb::handle Arguments::find(const char* name) const {
  const nb::handle value = PyDict_GetItemString(values_.ptr(), name);
  return value && !value.is_none() ? value : nb::handle();
}

TensorView Arguments::tensor(const char* name, bool may_be_int4, DType last_type) {
  const nb::handle value = find(name);
  if (!value) return {};
  const auto describe = [&](const char* attribute) {
    return std::string(nb::str(nb::handle(nb::getattr(value, attribute))).c_str());
  };
  const char* places = gpu_ != nullptr ? "the CPU or an NVIDIA GPU" : "the CPU";
  nb::dlpack::dltensor direct;
  const bool is_direct = view_directly(value, direct);
  const nb::object& owner = owners_.emplace_back(
      is_direct ? nb::borrow(value) : nb::steal(PyObject_CallOneArg(to_dlpack_.ptr(), value.ptr())));
  if (!owner) {
    const nb::python_error error;
    require<InvalidType>(nb::hasattr(value, "layout"), name, " must be a tensor, got ", class_name(value));
    require(!describe("dtype").starts_with("torch.float8") || describe("layout") != "torch.strided", name, " is of ",
            describe("dtype"), ", which needs PyTorch 2.10 or later and a tensor on ", places);
    fail(name, " must be a dense tensor on ", places, ", got a ", describe("layout"), " one on ", describe("device"));
  }
  const nb::dlpack::dltensor* shared = is_direct ? &direct : tensor_in(owner);
  const auto [device_type, gpu] = shared->device;
  const bool on_gpu = gpu_ != nullptr && device_type == nb::device::cuda::value;
  if (on_gpu) {
    require(gpu_->value_or(gpu) == gpu, name, " must be on cuda:", gpu_->value_or(gpu),
            " like the rest, got cuda:", gpu);
    *gpu_ = gpu;
  } else if (device_type != nb::device::cpu::value) {
    fail(name, " must be on ", places, ", got a tensor on ", describe("device"));
  }
  require(shared->ndim <= TensorView::kMaxRank, name, " must have at most ", TensorView::kMaxRank, " axes, got ",
          shared->ndim);
  const bool pairs = may_be_int4 && shared->dtype == nb::dtype<uint8_t>();
  const auto dtype = pairs ? DType::int4 : dtype_of(shared->dtype);
  if (!dtype || dtype > last_type) fail<InvalidType>(name, " has a type that no operator takes: ", describe("dtype"));

  TensorView view{.data = static_cast<std::byte*>(shared->data) + shared->byte_offset,
                  .dtype = *dtype,
                  .device = on_gpu ? Device::cuda : Device::cpu,
                  .rank = std::max(shared->ndim, 1),
                  .shape = {1}};
  for (int64_t axis = shared->ndim - 1, dense = 1; axis >= 0; dense *= view.shape[axis--]) {
    view.shape[axis] = shared->shape[axis];
    view.strides[axis] = shared->strides != nullptr && view.shape[axis] > 1 ? shared->strides[axis] : dense;
  }
  for (int axis = 0; pairs && axis < view.rank; ++axis) (axis + 1 < view.rank ? view.strides : view.shape)[axis] *= 2;
  if (view.data == nullptr && view.size() > 0)
    fail(name, " must hold its elements in memory, got a ", class_name(value), " that does not");
  return view;
}

ops::Quantized Arguments::quantized(const char* name) {
  const std::string base = name;
  const TensorView scale = (*this)[(base + "_scale").c_str()];
  return {tensor(name, static_cast<bool>(scale)), scale, (*this)[(base + "_offset").c_str()]};
}

template <class T>
T Arguments::convert(const char* name, nb::handle value) {
  const char* wanted = std::is_same_v<T, bool>       ? "True or False"
                       : std::is_integral_v<T>       ? "a 64-bit integer"
                       : std::is_floating_point_v<T> ? "a number"
                                                     : "a string";
  T result{};
  if (!nb::try_cast(value, result)) fail<InvalidType>(name, " must be ", wanted, ", got ", nb::repr(value).c_str());
  return result;
}

template bool Arguments::convert(const char*, nb::handle);
template int64_t Arguments::convert(const char*, nb::handle);
template float Arguments::convert(const char*, nb::handle);
template std::string_view Arguments::convert(const char*, nb::handle);

}  // namespace plait::python
