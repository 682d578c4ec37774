#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "gil.h"
#include "plait/backend/cpu/dispatch.h"
#include "plait/core/check.h"
#include "plait/core/system.h"
#include "plait/core/threads.h"
#include "plait/generate/models/families.h"

namespace plait::python {
namespace {

using namespace nb::literals;

nb::dict system_info() {
  std::vector<std::string_view> isas;
  for (const Backend* path : cpu::runnable_paths()) isas.push_back(path->name);
  nb::dict info;
  info["version"] = PLAIT_VERSION;
  info["compiler"] = PLAIT_COMPILER;
  info["isa"] = cpu::selected_path().name;
  info["isas"] = isas;
  info["devices"] = std::vector<std::string_view>{"cpu"};
  info["threads"] = default_threads();
  info["memory"] = Machine().available_memory();
  info["families"] = supported_model_types();
  return info;
}

double measure(std::optional<int> threads, FunctionRef<double(const Backend&)> measurement) {
  const int count = threads.value_or(default_threads());
  require(1 <= count && count <= kMaxThreads, "threads must be from 1 to ", kMaxThreads, ", got ", count);
  const WithoutGil released;
  const Backend& backend = cpu::selected_path();
  double rate = 0;
  backend.run({count}, [&] { rate = measurement(backend); });
  return rate;
}

}  // namespace

void bind_backend(nb::module_& module) {
  module.def("system_info", system_info, "What was built, and what this machine offers.");
  module.def(
      "measure_read_bandwidth",
      [](std::optional<int> threads) {
        return measure(threads, [](const Backend& backend) { return backend.measure_read_bandwidth(); });
      },
      "threads"_a = nb::none(), "Bytes a second from main memory.");
  module.def(
      "measure_peak_rate",
      [](const std::string& dtype, std::optional<int> threads) {
        const DType type = parse_dtype("dtype", dtype).value_or(DType::f32);
        return measure(threads, [&](const Backend& backend) { return backend.measure_peak_rate(type); });
      },
      "dtype"_a, "threads"_a = nb::none(), "Operations a second of the dot instructions for this weight type.");
}

}  // namespace plait::python
