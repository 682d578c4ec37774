// What the Python tests of collectives on GPUs do not reach.

#include <gtest/gtest.h>

#include <thread>

#include "../support/kernel_test.h"
#include "plait/backend/interface/device_collectives.h"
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
      const Buffer memory = gpu.allocate(2 * sizeof(float));
      const auto both = TensorView::contiguous(memory.data(), DType::f32, {2, 1}, Device::cuda);
      const comm::Output in(both.address(0), 1, DType::f32);
      const comm::Output out(both.address(1), 1, DType::f32);
      gpu.fill(both, 0);
      control.enqueue({comm::Operation::all_reduce, out, in}).wait();
      const auto launch = [&] {
        ++launches;
        gpu.clamp(both.slice(0, 0, 1), 4);
        control.launch({comm::Operation::all_to_all, out, in});
        gpu.gate({both.slice(0, 1, 1), both.slice(0, 0, 1)});
      };
      for (const float step : {1.0F, 2.0F, 3.0F, 5.0F, 0.5F}) {
        gpu.copy(in.data, &step, sizeof step);
        control.enqueue_agreed("step", [] {}, [&] { gpu.repeat(std::array{int64_t{1}}, launch); }).wait();
        float received = -1;
        gpu.read_back(&received, out.data, sizeof received);
        EXPECT_EQ(received, step < 4 ? step * step : 16);
      }
    };
    std::thread([&] { EXPECT_NO_THROW(gpu.run({}, run_steps)); }).join();
    EXPECT_EQ(launches, 2);  // One call runs and one is recorded.
    comm.close();
  });
}

TEST_P(GpuCollectives, CrossHostsAndNameARankThatLeavesItsCall) {
  if (device_collectives().count_gpus() < 2) GTEST_SKIP() << "there is only one GPU";
  const Backend& gpu = find_backend(Device::cuda);
  const auto body = [&](comm::Communicator& comm, bool leaves) {
    const Stream stream{.gpu = comm.rank()};
    gpu.run(stream, [&] {
      std::array<int32_t, 2> values{comm.rank() + 1, 0};
      const Buffer memory = gpu.allocate(sizeof values);
      gpu.copy(memory.data(), values.data(), sizeof values);
      gpu.read_back(values.data(), memory.data(), sizeof values);
      const comm::Output own(memory.data(), 1, DType::int32);
      const comm::Output theirs(memory.data() + own.bytes(), 1, DType::int32);
      const int peer = 1 - comm.rank();
      comm.enqueue(std::array{comm::Send{own, peer}}, std::array{comm::Recv{theirs, peer}}, stream).wait();
      const comm::CommunicatorControl control(comm);
      const auto queue = [&] {
        leaves ? comm.close(/*wait=*/false) : control.launch({comm::Operation::all_reduce, own, own});
      };
      const comm::Work work = control.enqueue_agreed("sum", [&] { comm.barrier(); }, queue);
      gpu.read_back(values.data(), memory.data(), sizeof values);
      work.wait();
      EXPECT_EQ(values, (std::array{3, peer + 1}));
    });
    comm.close();
  };
  on_ranks({0, 1}, {}, [&](comm::Communicator& comm) { body(comm, false); });
  for (const std::vector<int>& hosts : {one_host(2), {0, 1}}) {
    const auto errors = run_ranks(hosts, {}, [&](comm::Communicator& comm) { body(comm, comm.rank() == 1); });
    EXPECT_EQ(errors[0], "sum: rank 1 has closed its communicator");
  }
}

PLAIT_ON_PATHS(GpuCollectives, gpu_paths());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuCollectives);

}  // namespace
}  // namespace plait::test
