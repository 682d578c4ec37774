#pragma once

// The part of NCCL's binary interface that Plait uses. It is declared here so that the build needs no header of NCCL's.

#include <cuda_runtime.h>

#include <array>
#include <climits>
#include <cstddef>

namespace plait::cuda::nccl {

// NOLINTBEGIN(performance-enum-size): NCCL's are ints.
enum class Result { success = 0, invalid_argument = 4, invalid_usage = 5, in_progress = 7 };
enum class Type { int8, uint8, int32, uint32, int64, uint64, f16, f32, f64, bf16 };
enum class Op { sum, prod, max, min, avg };
// NOLINTEND(performance-enum-size)

using Comm = struct Communicator*;

struct UniqueId {
  std::array<char, 128> bytes;
};

/// The first fields of ncclConfig_t. NCCL gives the rest their defaults.
struct Config {
  static constexpr unsigned kMagic = 0xCAFEBEEF;

  size_t size = sizeof(Config);
  unsigned magic = kMagic;
  unsigned version = 21700;
  int blocking = INT_MIN;
  int cga_cluster_size = INT_MIN;
  int min_ctas = INT_MIN;
  int max_ctas = INT_MIN;
  const char* net_name = nullptr;
};

// Each is the type of the function whose name is "nccl" and its own.
using GetErrorString = const char*(Result result);
using GetLastError = const char*(Comm comm);
using GetUniqueId = Result(UniqueId* id);
using CommInitRankConfig = Result(Comm* comm, int ranks, UniqueId id, int rank, Config* config);
using CommGetAsyncError = Result(Comm comm, Result* state);
using CommAbort = Result(Comm comm);
using GroupStart = Result();
using GroupEnd = Result();
using AllReduce = Result(const void* in, void* out, size_t count, Type type, Op op, Comm comm, cudaStream_t stream);
using Reduce = Result(const void* in, void* out, size_t count, Type type, Op op, int root, Comm comm,
                      cudaStream_t stream);
using ReduceScatter = AllReduce;
using Broadcast = Result(const void* in, void* out, size_t count, Type type, int root, Comm comm, cudaStream_t stream);
using AllGather = Result(const void* in, void* out, size_t count, Type type, Comm comm, cudaStream_t stream);
using Send = Result(const void* in, size_t count, Type type, int peer, Comm comm, cudaStream_t stream);
using Recv = Result(void* out, size_t count, Type type, int peer, Comm comm, cudaStream_t stream);

}  // namespace plait::cuda::nccl
