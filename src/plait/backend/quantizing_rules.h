#pragma once

// What every back end goes by when it quantises floats to a format with super-scales.

#include <array>
#include <cmath>

#include "plait/backend/host_and_device.h"

namespace plait {

/// Keeps a block of zeros from dividing by 0, and values whose squares underflow from escaping the bound on norms.
constexpr float kSmallestScale = 1e-18F;

/// Where the search for a scale tries to put a block's largest weight. The lowest level is further from 0 than the
/// highest, so the scale takes whichever sign suits the block.
using ExtremeLevels = std::array<float, 5>;

/// For the code book of `kInt4Weights`.
constexpr ExtremeLevels kExtremeCodeLevels{-48, -45, -42, 37, 40};

constexpr ExtremeLevels extreme_even_levels(float lowest) {
  return {1.03F * lowest, lowest, 0.97F * lowest, 0.94F * lowest, 0.91F * lowest};
}

/// An input's gain is the root mean square of its weights, relative to that of all inputs. There is a floor, since an
/// input whose weights are small in a sample of the outputs may have large weights in the rest.
PLAIT_HOST_AND_DEVICE float gain_for(double squares, double mean_squares) {
  constexpr double kFloor = 1.0 / 64;
  return mean_squares > 0 ? static_cast<float>(std::sqrt(squares / mean_squares + kFloor)) : 1;
}

}  // namespace plait
