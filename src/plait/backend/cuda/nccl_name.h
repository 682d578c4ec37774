#pragma once

// The tests put another header in this one's place, which names their stand-in.

namespace plait::cuda {

/// If the process has a library of this name already, as it has after importing PyTorch, the loader gives that one.
inline const char* usual_nccl_library() { return "libnccl.so.2"; }

}  // namespace plait::cuda
