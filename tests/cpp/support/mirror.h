#pragma once

#include "plait/backend/backend.h"

namespace plait::test {

/// The CUDA back end as kernel tests call it: views and spans are on the host, and each call copies them both ways.
const Backend& mirrored_gpu();

}  // namespace plait::test
