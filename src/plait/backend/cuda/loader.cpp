#include <dlfcn.h>

#include <cstdlib>

#include "plait/backend/cuda/module.h"
#include "plait/backend/interface/device_collectives.h"
#include "plait/core/check.h"
#include "plait/core/system.h"

namespace plait::cuda {

const Module& load_module() {
  static const Module& loaded = []() -> const Module& {
    const char* named = std::getenv("PLAIT_CUDA_MODULE");
    const bool is_named = named != nullptr && *named != '\0';
    const std::filesystem::path path = is_named ? named : beside_this_library("libplait_cuda.so");
    require<Error>(is_named || std::filesystem::exists(path),
                   "this build of Plait has no CUDA back end: build it again with nvcc on PATH and PLAIT_CUDA=ON");
    void* library = dlopen(path.c_str(), RTLD_NOW);
    const void* module = library != nullptr ? dlsym(library, "plait_cuda_module") : nullptr;
    if (module == nullptr) fail<Error>("the CUDA back end cannot be loaded: ", dlerror());
    return *static_cast<const Module*>(module);
  }();
  return loaded;
}

}  // namespace plait::cuda

const plait::DeviceCollectives& plait::device_collectives() { return *cuda::load_module().collectives; }
