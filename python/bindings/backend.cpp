#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "gil.h"
#include "plait/backend/cpu/dispatch.h"
#include "plait/backend/cuda/module.h"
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
  info["threads"] = default_threads();
  info["memory"] = Machine().available_memory();
  info["families"] = supported_model_types();
  return info;
}

/// Apart from the rest, since asking starts the driver.
nb::dict cuda_info() {
  std::optional<std::string> built;
  std::vector<std::string> gpus;
  std::optional<std::string> problem;
  try {
    const WithoutGil released;
    built = cuda::load_module().built();
    gpus = cuda::load_module().gpus();
  } catch (const Error& error) {
    problem = error.what();
  }
  nb::dict info;
  info["built"] = built;
  info["gpus"] = gpus;
  info["problem"] = problem;
  return info;
}

double measure(std::optional<int> threads, std::string_view device_name,
               FunctionRef<double(const Backend&)> measurement) {
  const int count = threads.value_or(default_threads());
  require(1 <= count && count <= kMaxThreads, "threads must be from 1 to ", kMaxThreads, ", got ", count);
  const WithoutGil released;
  const auto [device, gpu] = parse_device(device_name);
  const Backend& backend = find_backend(device);
  double rate = 0;
  backend.run({count, gpu}, [&] { rate = measurement(backend); });
  return rate;
}

}  // namespace

void bind_backend(nb::module_& module) {
  module.def("system_info", system_info, "What was built, and what this machine offers.");
  module.def("cuda_info", cuda_info, "What the CUDA back end was built for, the GPUs found, or why there are none.");
  module.def(
      "measure_read_bandwidth",
      [](std::optional<int> threads, const std::string& device) {
        return measure(threads, device, [](const Backend& backend) { return backend.measure_read_bandwidth(); });
      },
      "threads"_a = nb::none(), "device"_a = "cpu", "Bytes a second from main memory, or in a copy within a GPU's.");
  module.def(
      "measure_peak_rate",
      [](const std::string& dtype, std::optional<int> threads, const std::string& device) {
        const DType type = parse_dtype("dtype", dtype).value_or(DType::f32);
        return measure(threads, device, [&](const Backend& backend) { return backend.measure_peak_rate(type); });
      },
      "dtype"_a, "threads"_a = nb::none(), "device"_a = "cpu",
      "Operations a second of the dot instructions for this weight type.");
}

}  // namespace plait::python
