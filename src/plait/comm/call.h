#pragma once

// How a collective is described. comm.h runs these.

#include <chrono>
#include <concepts>
#include <cstdint>
#include <optional>
#include <ranges>
#include <string>
#include <type_traits>
#include <vector>

#include "plait/core/dtype.h"
#include "plait/core/error.h"
#include "plait/core/reduce_op.h"

namespace plait::comm {

/// A rank died, stalled or disagreed. The communicator refuses every later call.
class PLAIT_API CommError : public Error {
 public:
  using Error::Error;
};

template <class T>
  requires std::is_arithmetic_v<T> && (sizeof(T) <= 8)
constexpr DType dtype_of() {
  using enum DType;
  if (std::same_as<T, bool>) return boolean;
  if (std::floating_point<T>) return sizeof(T) == 4 ? f32 : f64;
  if (std::is_signed_v<T>) return sizeof(T) == 1 ? int8 : sizeof(T) == 2 ? int16 : sizeof(T) == 4 ? int32 : int64;
  return sizeof(T) == 1 ? uint8 : sizeof(T) == 2 ? uint16 : sizeof(T) == 4 ? uint32 : uint64;
}

/// Consecutive elements, which someone else owns. A vector, array or span of numbers converts to it. They are in host
/// memory, except for `Communicator::enqueue`.
template <class Void>
struct Elements {
  Elements() = default;
  Elements(Void* data, int64_t count, DType dtype) : data(data), count(count), dtype(dtype) {}
  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range>
  Elements(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload): Elements is no range.
      : Elements(std::ranges::data(range), std::ranges::ssize(range), dtype_of<std::ranges::range_value_t<Range>>()) {}

  operator Elements<const void>() const
    requires(!std::is_const_v<Void>)
  {
    return {data, count, dtype};
  }

  int64_t bytes() const { return count * (bit_width(dtype) / 8); }

  Void* data = nullptr;
  int64_t count = 0;
  DType dtype = DType::f32;
};

using Input = Elements<const void>;
using Output = Elements<void>;

/// With N ranks. A buffer of "N blocks" has one for each rank.
enum class Operation : uint8_t {
  barrier,
  broadcast,       // The root's `out` goes to every rank's. There is no `in`.
  all_reduce,      // Every `out` is the reduction of all `in`.
  reduce,          // The same, for the root's `out` alone.
  all_gather,      // Rank i's `in` becomes block i of every `out`.
  gather,          // The same, for the root's `out` alone.
  reduce_scatter,  // Rank i's `out` is the reduction of block i of all `in`.
  scatter,         // Rank i's `out` is block i of the root's `in`.
  all_to_all,      // Block j of rank i's `in` becomes block i of rank j's `out`.
};

/// Where a buffer's N blocks lie, in elements. Without counts they are equal; without offsets they are consecutive.
struct Blocks {
  std::vector<int64_t> counts;
  std::vector<int64_t> offsets;
};

/// One collective. `in` is left as it is unless the call is in place: that is, `in` and `out` are the same, or the
/// smaller is this rank's block of the larger. `all_to_all` is never in place.
struct Call {
  Operation operation = Operation::barrier;
  Output out;
  Input in;
  ReduceOp op = ReduceOp::sum;
  int root = 0;
  Blocks out_blocks;
  Blocks in_blocks;
};

/// All ranks must give the same options, except for the timeout.
struct Options {
  /// The longest that one wait may last.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  /// Whether reductions combine raw values in rank order, so that their bits depend on neither the size nor the hosts.
  /// By default they do on one host, unless an algorithm is named.
  std::optional<bool> strict;
  /// Overrides the selector's choice, such as "ring" or "all_reduce=ring,all_to_all=pairwise". By default,
  /// PLAIT_COMM_ALGORITHM.
  std::optional<std::string> algorithm;
  /// Each rank's staging memory. By default it follows the number of ranks and hosts.
  std::optional<int64_t> staging_bytes;
  /// The share of each chunk that the "parallel" algorithm reduces within the hosts first.
  double local_first_share = 0.5;
};

}  // namespace plait::comm
