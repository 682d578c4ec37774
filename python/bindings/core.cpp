#include "bindings.h"
#include "plait/comm/call.h"
#include "plait/core/check.h"
#include "plait/tables/tables.h"

namespace plait::python {
namespace {

template <class Failure>
void raise_as(PyObject* type) {
  nb::register_exception_translator(
      [](const std::exception_ptr& failure, void* python_type) {
        try {
          std::rethrow_exception(failure);
        } catch (const Failure& error) {
          // A path in the message need not be UTF-8.
          const nb::object message = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
          PyErr_SetObject(static_cast<PyObject*>(python_type), message.ptr());
        }
      },
      type);
}

template <class Failure>
PyObject* define_error(nb::module_& module, const char* name, const char* doc, PyObject* base,
                       const char* package = "plait") {
  PyObject* type = PyErr_NewExceptionWithDoc(concat(package, '.', name).c_str(), doc, base, nullptr);
  module.attr(name) = nb::handle(type);
  raise_as<Failure>(type);
  return type;
}

}  // namespace

std::optional<DType> parse_dtype(const char* argument, const std::string& name) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::int8, DType::int4}) {
    if (to_string(dtype) == name) return dtype;
  }
  require(name == "auto", argument, " must be auto, f32, bf16, f16, int8 or int4, got \"", name, '"');
  return std::nullopt;
}

DType parse_any_dtype(std::string_view name) {
  std::array<std::string_view, static_cast<size_t>(DType::e8m0) + 1> names;
  for (size_t index = 0; index < names.size(); ++index) names[index] = to_string(static_cast<DType>(index));
  return static_cast<DType>(place_among(names, name, "dtype"));
}

std::optional<DType> dtype_of(nb::dlpack::dtype dtype) {
  using enum nb::dlpack::dtype_code;
  using enum DType;
  static constexpr std::pair<nb::dlpack::dtype_code, DType> kKnown[]{
      {Float, f32},    {Bfloat, bf16},        {Float, f16},        {Float, f64},
      {Bool, boolean}, {Int, int8},           {Int, int16},        {Int, int32},
      {Int, int64},    {UInt, uint8},         {UInt, uint16},      {UInt, uint32},
      {UInt, uint64},  {Float8_E4M3FN, e4m3}, {Float8_E5M2, e5m2}, {Float8_E8M0FNU, e8m0}};
  for (const auto& [code, known] : kKnown) {
    if (dtype.code == static_cast<uint8_t>(code) && dtype.bits == bit_width(known)) return known;
  }
  return std::nullopt;
}

nb::object as_bytes(void* data, int64_t size, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  const nb::capsule keeper(new Owner(std::move(owner)), [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
  return nb::ndarray<nb::numpy, uint8_t>(data, {static_cast<size_t>(size)}, keeper).cast();
}

void bind_core(nb::module_& module) {
  // Later translators are tried first, so bases come before what derives from them.
  PyObject* base = define_error<Error>(module, "Error", "The base of Plait's errors, bad arguments aside.", nullptr);
  define_error<CheckpointError>(module, "CheckpointError", "A checkpoint is missing, damaged or unsupported.", base);
  define_error<OutOfMemoryError>(module, "OutOfMemoryError", "The work does not fit in memory.", base);
  define_error<DiskError>(module, "DiskError", "A file or folder could not be written or read back.", base);
  // Programs written for torch.distributed catch RuntimeError.
  const nb::tuple both = nb::make_tuple(nb::handle(base), nb::handle(PyExc_RuntimeError));
  define_error<comm::CommError>(module, "CommError", "A rank died, stalled or disagreed.", both.ptr(), "plait.comm");
  raise_as<InvalidArgument>(PyExc_ValueError);
  raise_as<InvalidType>(PyExc_TypeError);
  define_error<tables::NonFiniteGradient>(module, "NonFiniteGradient", "A gradient holds NaN or infinity.",
                                          PyExc_ValueError, "plait.tables");
}

}  // namespace plait::python
