#pragma once

// Times several ways to do one thing in turns, on all ranks of MPI's world.

#include <mpi.h>

#include <functional>
#include <iostream>
#include <span>
#include <string>
#include <vector>

struct Contender {
  std::string name;
  std::function<void()> run;
};

/// That of the slowest rank.
inline double seconds_per_call(const Contender& side, int64_t calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int64_t call = 0; call < calls; ++call) side.run();
  double seconds = (MPI_Wtime() - start) / static_cast<double>(calls);
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

/// Rank 0 prints a line for each side: the work, its size, the side, and its microseconds in each round.
inline void take_turns(const std::string& work, int64_t size, std::span<const Contender> sides, int rounds) {
  constexpr double kTrialSeconds = 0.004;
  std::vector<std::string> lines(sides.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t index = 0; index < sides.size(); ++index) {
      int64_t calls = 1;
      while (static_cast<double>(calls) * seconds_per_call(sides[index], calls) < kTrialSeconds) calls *= 2;
      lines[index] += ' ' + std::to_string(1e6 * seconds_per_call(sides[index], calls > 1 ? 4 * calls : 2));
    }
  }
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (size_t index = 0; rank == 0 && index < sides.size(); ++index) {
    std::cout << work << ' ' << size << ' ' << sides[index].name << lines[index] << '\n';
  }
}
