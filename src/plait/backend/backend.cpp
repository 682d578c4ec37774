#include "plait/backend/backend.h"

#include "plait/backend/cpu/dispatch.h"
#include "plait/core/check.h"

namespace plait {

const Backend& find_backend(std::string_view device) {
  require(device == "cpu", "device must be \"cpu\", the only one in this build, got \"", device, '"');
  return cpu::selected_path();
}

}  // namespace plait
