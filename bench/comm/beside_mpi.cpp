// Times Plait and MPI in turns, in the same processes: mpirun -n N beside_mpi ROUNDS OPERATION:BYTES...

#include <mpi.h>
#include <plait/comm/comm.h>

#include <algorithm>
#include <functional>
#include <iostream>
#include <map>

#include "../turns.h"

namespace {

using namespace plait::comm;
using plait::DType;

/// As in nccl-tests, the size is that of the larger buffer.
struct Work {
  std::string name;
  int64_t bytes;
  int ranks;

  Operation operation() const {
    using enum Operation;
    const std::map<std::string, Operation> known{{"all_reduce", all_reduce}, {"all_reduce_in_place", all_reduce},
                                                 {"all_gather", all_gather}, {"reduce_scatter", reduce_scatter},
                                                 {"all_to_all", all_to_all}, {"broadcast", broadcast}};
    return known.at(name);
  }
  bool in_place() const { return name == "all_reduce_in_place" || name == "broadcast"; }
  int total() const { return static_cast<int>(bytes / sizeof(float)); }
  int block() const { return total() / ranks; }
  int inputs() const { return name == "all_gather" ? block() : total(); }
  int outputs() const { return name == "reduce_scatter" ? block() : total(); }
};

struct Side {
  std::string name;
  std::span<float> out;
  std::span<float> in;
  std::function<void()> run;
};

std::function<void()> with_mpi(const Work& work, float* out, const float* in) {
  const auto [total, block] = std::pair(work.total(), work.block());
  const void* source = work.in_place() ? MPI_IN_PLACE : static_cast<const void*>(in);
  switch (work.operation()) {
    case Operation::all_reduce: return [=] { MPI_Allreduce(source, out, total, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); };
    case Operation::all_gather:
      return [=] { MPI_Allgather(in, block, MPI_FLOAT, out, block, MPI_FLOAT, MPI_COMM_WORLD); };
    case Operation::all_to_all:
      return [=] { MPI_Alltoall(in, block, MPI_FLOAT, out, block, MPI_FLOAT, MPI_COMM_WORLD); };
    case Operation::broadcast: return [=] { MPI_Bcast(out, total, MPI_FLOAT, 0, MPI_COMM_WORLD); };
    default:
      return [=, counts = std::vector(work.ranks, block)] {  // Open MPI's form for equal blocks is the slower one.
        MPI_Reduce_scatter(in, out, counts.data(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      };
  }
}

void race(Communicator& comm, const Work& work, int rounds) {
  std::vector<float> plain(2 * int64_t{work.total()});
  const SharedArray shared = comm.empty(std::ssize(plain), DType::f32);
  const auto make_side = [&](const char* name, float* memory) {
    return Side{name,
                {memory, static_cast<size_t>(work.outputs())},
                {work.in_place() ? memory : memory + work.total(), static_cast<size_t>(work.inputs())}};
  };
  std::array sides{make_side("mpi", plain.data()), make_side("ordinary", plain.data()),
                   make_side("registered", static_cast<float*>(shared.data))};
  const auto call_of = [&](const Side& side) { return Call{work.operation(), side.out, side.in}; };
  sides[0].run = with_mpi(work, sides[0].out.data(), sides[0].in.data());
  sides[1].run = [&comm, call = call_of(sides[1])] { comm.run(call); };
  sides[2].run = [plan = comm.plan(call_of(sides[2]))] { plan.run(); };

  std::vector<float> expected;
  for (const Side& side : sides) {
    std::ranges::fill(side.out, -1);
    for (size_t i = 0; i < side.in.size(); ++i) side.in[i] = static_cast<float>((i + comm.rank()) % 251);
    side.run();
    if (expected.empty()) expected.assign(side.out.begin(), side.out.end());
    if (!std::ranges::equal(side.out, expected)) throw plait::Error(side.name + " differs from MPI in " + work.name);
    std::ranges::fill(side.in, 0);  // Sums in place then stay finite.
  }
  std::array<Contender, 3> contenders;
  std::ranges::transform(sides, contenders.begin(), [](const Side& side) { return Contender{side.name, side.run}; });
  take_turns(work.name, work.bytes, contenders, rounds);
}

}  // namespace

int main(int count, char** arguments) try {
  MPI_Init(nullptr, nullptr);  // For one thread, which is its quickest mode.
  Communicator comm = init();
  for (const std::string item : std::span(arguments, count).subspan(2)) {
    const size_t colon = item.find(':');
    race(comm, {item.substr(0, colon), std::stoll(item.substr(colon + 1)), comm.size()}, std::stoi(arguments[1]));
  }
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
