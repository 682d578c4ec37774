#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "bindings.h"
#include "plait/backend/operators/common.h"
#include "plait/core/check.h"

namespace plait::python {

/// An operator's arguments and outputs by name. What is missing or None is absent, or takes its fallback.
///
/// Tensors arrive through DLPack, without a copy or a conversion, and stay alive as long as this does.
class Arguments {
 public:
  /// `to_dlpack` turns a tensor into a capsule. With `gpu`, tensors may be on one GPU, whose number is put there.
  Arguments(nb::handle values, nb::handle to_dlpack, std::optional<int>* gpu = nullptr)
      : values_(values), to_dlpack_(to_dlpack), gpu_(gpu) {}

  TensorView operator[](const char* name) { return tensor(name, /*may_be_int4=*/false); }
  /// It may have a type that other operators refuse.
  TensorView of_any_type(const char* name) { return tensor(name, /*may_be_int4=*/false, DType::e8m0); }

  /// With `name`_scale and `name`_offset. Unsigned bytes that have a scale are pairs of int4.
  ops::Quantized quantized(const char* name);
  ops::StaticQuant quant() { return {(*this)["quant_scale"], (*this)["quant_offset"]}; }

  template <class T>
  std::optional<T> optional(const char* name) const {
    const nb::handle value = find(name);
    return value ? std::optional(convert<T>(name, value)) : std::nullopt;
  }

  template <class T>
  T value_or(const char* name, T fallback) const {
    return optional<T>(name).value_or(fallback);
  }

  /// The enumerator whose place a string has among `names`. By default, the first.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<std::string_view> names) const {
    return static_cast<Enum>(place_among(names, value_or(name, *names.begin()), name));
  }

 private:
  nb::handle find(const char* name) const;
  TensorView tensor(const char* name, bool may_be_int4, DType last_type = DType::boolean);
  template <class T>
  static T convert(const char* name, nb::handle value);

  nb::handle values_;
  nb::handle to_dlpack_;
  std::optional<int>* gpu_;
  std::vector<nb::object> owners_;
};

}  // namespace plait::python
