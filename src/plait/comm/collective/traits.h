#pragma once

#include <array>
#include <iosfwd>
#include <string_view>

#include "plait/comm/call.h"

namespace plait::comm {

constexpr int kMaxRanks = 1 << 16;

/// Which slices of a collective's data a buffer has.
enum class Holds : uint8_t { nothing, own, all, all_at_root };

/// All that the layers below need to know of an operation.
struct Traits {
  std::string_view name;
  Holds in;
  Holds out;
  bool reduces;
  /// Whether its slices are the caller's blocks, one for each rank. Otherwise the algorithm cuts them.
  bool has_blocks;

  constexpr bool rooted() const { return in == Holds::all_at_root || out == Holds::all_at_root; }
  /// Whether a rank may pass on slices that its output has no room for.
  constexpr bool needs_scratch() const { return out == Holds::own || out == Holds::all_at_root; }
};

inline constexpr std::array<Traits, 9> kTraits{{
    {"barrier", Holds::nothing, Holds::nothing, false, false},
    {"broadcast", Holds::all_at_root, Holds::all, false, false},
    {"all_reduce", Holds::all, Holds::all, true, false},
    {"reduce", Holds::all, Holds::all_at_root, true, false},
    {"all_gather", Holds::own, Holds::all, false, true},
    {"gather", Holds::own, Holds::all_at_root, false, true},
    {"reduce_scatter", Holds::all, Holds::own, true, true},
    {"scatter", Holds::all_at_root, Holds::own, false, true},
    {"all_to_all", Holds::all, Holds::all, false, true},
}};

inline constexpr std::array<std::string_view, 8> kReduceOpNames{"sum", "prod", "max", "min",
                                                                "avg", "band", "bor", "bxor"};

constexpr const Traits& traits(Operation operation) { return kTraits[static_cast<size_t>(operation)]; }
constexpr std::string_view name_of(ReduceOp op) { return kReduceOpNames[static_cast<size_t>(op)]; }

/// What the buffer holds on one rank, which is never `all_at_root`.
constexpr Holds at(Holds holds, bool is_root) {
  return holds != Holds::all_at_root ? holds : is_root ? Holds::all : Holds::nothing;
}

/// These throw InvalidArgument, listing the names.
Operation parse_operation(std::string_view name);
ReduceOp parse_reduce_op(std::string_view name);

/// What every rank must agree on before a collective writes anything.
struct Signature {
  static constexpr int64_t kUneven = -1;

  int64_t count = 0;  // The elements of one block, if the operation has blocks.
  int32_t root = 0;
  Operation operation = Operation::barrier;
  DType dtype = DType::f32;
  ReduceOp op = ReduceOp::sum;
  enum class Purpose : uint8_t { run, run_on_gpu, plan, split, connect_gpus } purpose = Purpose::run;

  auto operator<=>(const Signature&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Signature& signature);

}  // namespace plait::comm
