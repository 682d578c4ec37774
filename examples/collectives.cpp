// Averages a vector over all ranks, eagerly and then with a plan. Run it alone, or as `mpirun -n 2 collectives`.

#include <plait/comm/comm.h>

#include <algorithm>
#include <iostream>
#include <vector>

int main() try {
  namespace comm = plait::comm;
  comm::bind();
  comm::Communicator world = comm::init({.timeout = std::chrono::seconds(60)});

  std::vector<float> loss{static_cast<float>(world.rank())};
  world.all_reduce(loss, plait::ReduceOp::avg);

  const comm::SharedArray shared = world.empty(1 << 20, plait::DType::f32);
  const std::span gradients(static_cast<float*>(shared.data), shared.count);
  const comm::Plan plan = world.plan({.operation = comm::Operation::all_reduce, .out = shared, .in = shared});
  for (int step = 1; step <= 3; ++step) {
    std::ranges::fill(gradients, step);
    plan.run();
  }
  if (world.rank() == 0) std::cout << "mean rank " << loss[0] << ", last sum " << gradients.back() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
