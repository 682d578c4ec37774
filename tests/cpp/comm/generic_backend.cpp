// Under ThreadSanitizer, collectives are built with the one kernel that they call, and so without OpenMP or GPUs.

#include "plait/backend/backend.h"
#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/interface/device_collectives.h"
#include "plait/core/check.h"

const plait::DeviceCollectives& plait::device_collectives() { fail<Error>("this build has no CUDA back end"); }

const plait::HostBackend& plait::host_backend() {
  static const HostBackend backend = [] {
    HostBackend generic("generic");
    generic.combine = cpu::generic::combine;
    return generic;
  }();
  return backend;
}
