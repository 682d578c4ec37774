// One rank, which is all that a machine with one GPU can have. The Python tests have more.

#include <gtest/gtest.h>

#include <thread>

#include "../support/kernel_test.h"
#include "plait/comm/communicator_control.h"
#include "ranks.h"

namespace plait::test {
namespace {

std::vector<const Backend*> gpu_paths() {
  std::vector<const Backend*> paths = paths_under_test();
  std::erase_if(paths, [](const Backend* path) { return path->device == Device::cpu; });
  return paths;
}

using GpuCollectives = KernelTest;

// A send to oneself is the one transfer for which NCCL launches a kernel with one rank.
TEST_P(GpuCollectives, ReplayInGraphsAndEndWithTheThreadThatRecordedThem) {
  const Backend& gpu = find_backend(Device::cuda);
  on_ranks(one_host(1), {}, [&](comm::Communicator& comm) {
    const comm::CommunicatorControl control(comm);
    int launches = 0;
    const auto run_steps = [&] {
      const Buffer memory = gpu.allocate(2 * sizeof(int64_t));
      const comm::Output in(memory.data(), 1, DType::int64);
      const comm::Output out(memory.data() + in.bytes(), 1, DType::int64);
      control.enqueue({comm::Operation::all_reduce, out, in}).wait();
      const auto launch = [&] {
        ++launches;
        control.launch({comm::Operation::all_to_all, out, in});
      };
      for (int64_t step = 0; step < 6; ++step) {
        gpu.copy(in.data, &step, sizeof step);
        control.enqueue_agreed("step", [] {}, [&] { gpu.repeat(std::array{int64_t{1}}, launch); }).wait();
        int64_t received = -1;
        gpu.read_back(&received, out.data, sizeof received);
        EXPECT_EQ(received, step);
      }
    };
    std::thread([&] { EXPECT_NO_THROW(gpu.run({}, run_steps)); }).join();
    EXPECT_EQ(launches, 2);  // One call runs and one is recorded.
    comm.close();
  });
}

PLAIT_ON_PATHS(GpuCollectives, gpu_paths());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuCollectives);

}  // namespace
}  // namespace plait::test
