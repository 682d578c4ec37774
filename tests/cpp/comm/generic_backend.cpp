// Under ThreadSanitizer, collectives are built with the one kernel that they call, and so without OpenMP.

#include "plait/backend/backend.h"
#include "plait/backend/cpu/kernels/kernels.h"

const plait::Backend& plait::find_backend(Device /*device*/) {
  static const Backend backend{.combine = cpu::generic::combine};
  return backend;
}
