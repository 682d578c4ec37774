#pragma once

#include <cstdint>

#include "plait/backend/host_and_device.h"

namespace plait {

/// What a row or column of this sum is multiplied by, so that `count` of them sum to 1.
template <class Real>
PLAIT_HOST_AND_DEVICE Real sinkhorn_factor(Real sum, int64_t count) {
  constexpr float kEpsilon = 1e-8F;
  return 1 / (static_cast<Real>(count) * (sum + kEpsilon));
}

/// The gradient of that sum, from the gradient of its factor.
PLAIT_HOST_AND_DEVICE float sinkhorn_sum_gradient(float dfactor, float factor, int64_t count) {
  return -dfactor * static_cast<float>(count) * factor * factor;
}

}  // namespace plait
