// Times Plait and MPI in turns, in the same processes: mpirun -n N beside_mpi ROUNDS OPERATION:BYTES...
// Each line of output is the operation, the bytes, a side, and its microseconds in each round.

#include <mpi.h>
#include <plait/comm/comm.h>

#include <algorithm>
#include <functional>
#include <iostream>
#include <map>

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
  std::vector<double> microseconds;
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

/// That of the slowest rank.
double seconds_per_call(const Side& side, int64_t calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int64_t call = 0; call < calls; ++call) side.run();
  double seconds = (MPI_Wtime() - start) / static_cast<double>(calls);
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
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
  constexpr double kTurnSeconds = 0.03;
  for (int round = 0; round < rounds; ++round) {
    for (Side& side : sides) {
      int64_t calls = 1;
      while (static_cast<double>(calls) * seconds_per_call(side, calls) < kTurnSeconds / 8) calls *= 2;
      side.microseconds.push_back(1e6 * seconds_per_call(side, 4 * calls));
    }
  }
  for (const Side& side : sides) {
    if (comm.rank() != 0) break;
    std::cout << work.name << ' ' << work.bytes << ' ' << side.name;
    for (const double time : side.microseconds) std::cout << ' ' << time;
    std::cout << '\n';
  }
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
