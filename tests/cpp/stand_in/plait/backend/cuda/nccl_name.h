#pragma once

#include <dlfcn.h>

#include "stand_in.h"

namespace plait::cuda {

/// The stand-in for NCCL is part of this module.
inline const char* usual_nccl_library() {
  Dl_info module{};
  dladdr(reinterpret_cast<void*>(&stand_in::take_memory), &module);
  return module.dli_fname;
}

}  // namespace plait::cuda
