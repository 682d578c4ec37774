#include "plait/backend/backend.h"

#include <charconv>

#include "plait/backend/cpu/dispatch.h"
#include "plait/backend/cuda/module.h"
#include "plait/backend/interface/device_tables.h"
#include "plait/core/check.h"

namespace plait {

const Backend& find_backend(Device device) {
  return device == Device::cpu ? host_backend() : *cuda::load_module().backend;
}

const DeviceTables* find_device_tables(Device device) {
  return device == Device::cpu ? nullptr : cuda::load_module().tables;
}

const HostBackend& host_backend() { return cpu::selected_path(); }

std::string name_of(const NamedDevice& device) {
  return device.device == Device::cpu ? "cpu" : concat("cuda:", device.gpu);
}

NamedDevice parse_device(std::string_view name) {
  if (name == "cpu" || name == "cuda") return {name == "cpu" ? Device::cpu : Device::cuda};
  constexpr std::string_view kPrefix = "cuda:";
  int gpu = -1;
  const bool numbered =
      name.starts_with(kPrefix) && std::from_chars(name.begin() + kPrefix.size(), name.end(), gpu).ptr == name.end();
  require(numbered && gpu >= 0, R"(device must be "cpu", "cuda" or a numbered GPU such as "cuda:1", got ")", name, '"');
  return {Device::cuda, gpu};
}

}  // namespace plait
