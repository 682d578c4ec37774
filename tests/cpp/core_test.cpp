#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "plait/core/check.h"
#include "plait/core/numa.h"
#include "plait/core/random.h"
#include "plait/core/system.h"
#include "plait/core/threads.h"
#include "support/tiny_model.h"

namespace plait::test {
namespace {

TEST(Threads, RunEveryIndexOnceInJobAfterJob) {
  for (const int threads : {1, 2, 5}) {
    with_threads(threads, [&] {
      EXPECT_EQ(thread_count(), threads);
      for (int job = 0; job < 2000; ++job) {
        std::vector<int> visits(job % 23);
        parallel_for(std::ssize(visits),
                     [&](int64_t i) { parallel_for(2, [&](int64_t j) { std::atomic_ref(visits[i]) += int(j); }); });
        ASSERT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
      }
    });
  }
}

TEST(Threads, RunTasksAtTheSameTime) {
  std::atomic<int> arrived = 0;
  with_threads(3, [&] {
    parallel_for(3, [&](int64_t) {
      for (++arrived; arrived < 3;) std::this_thread::yield();
    });
  });
  EXPECT_EQ(arrived, 3);
}

TEST(Threads, RethrowAndCarryOn) {
  with_threads(3, [] {
    EXPECT_TRUE(throws<Error>([] { parallel_for(9, [](int64_t i) { require(i != 7, "task ", i); }); }, "task 7"));
    std::atomic<int64_t> sum = 0;
    parallel_for(9, [&](int64_t i) { sum += i; });
    EXPECT_EQ(sum, 36);
  });
}

TEST(Threads, WorkAloneAfterFork) {
  with_threads(2, [] {});
  const pid_t child = fork();
  if (child == 0) with_threads(2, [] { _exit(thread_count()); });
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_EQ(WEXITSTATUS(status), 1);
}

TEST(Random, MatchesPhiloxKnownAnswers) {
  using Bits = std::array<uint32_t, 4>;
  EXPECT_EQ(random_bits(0, {}), (Bits{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(random_bits(0x299f31d0a4093822, {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}),
            (Bits{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(Machine, HonoursTheTightestCgroupV2Above) {
  const TemporaryFolder root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  EXPECT_EQ(Machine(root.path()).available_memory(), 8000 * 1024);
  root.write("proc/self/cgroup", "0::/outer/inner\n");
  root.write("sys/fs/cgroup/outer/inner/memory.max", "max\n");
  root.write("sys/fs/cgroup/outer/memory.max", "5000\n");
  root.write("sys/fs/cgroup/outer/memory.current", "3000\n");
  root.write("sys/fs/cgroup/outer/memory.stat", "anon 1000\ninactive_file 1500\nactive_file 500\n");
  root.write("sys/fs/cgroup/outer/cpu.max", "150000 100000\n");
  EXPECT_EQ(Machine(root.path()).available_memory(), 4000);
  EXPECT_EQ(Machine(root.path()).usable_cores(), 1);
}

TEST(Machine, HonoursCgroupV1InAContainer) {
  const TemporaryFolder root;
  root.write("proc/self/cgroup", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(Machine(root.path()).available_memory(), 6000);
  EXPECT_EQ(Machine(root.path()).usable_cores(), 1);
}

TEST(Machine, CountsSiblingThreadsOnce) {
  const TemporaryFolder root;
  for (const std::vector<int>& core : Machine().cores()) {
    for (const int cpu : core) {
      root.write(concat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"), "0-1023\n");
    }
  }
  EXPECT_EQ(Machine(root.path()).usable_cores(), 1);
}

TEST(Machine, ListsTheNodesOfItsCores) {
  const TemporaryFolder root;
  std::vector<int> expected;
  for (const std::vector<int>& core : Machine().cores()) {
    expected.push_back(core.front() + 3);
    for (const int cpu : core) root.write(concat("sys/devices/system/cpu/cpu", cpu, "/node", expected.back()), "");
  }
  std::ranges::sort(expected);
  EXPECT_EQ(Machine(root.path()).numa_nodes(), expected);
}

TEST(Numa, InterleavingSetsTheBuffersPolicy) {
  const Buffer buffer = allocate_host(2 * kHugePage);
  int policy = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) != 0 || policy != MPOL_DEFAULT)
    GTEST_SKIP() << "this system has no memory policies, or one is set";
  ASSERT_TRUE(interleave(buffer, Machine().numa_nodes()));
  ASSERT_EQ(syscall(SYS_get_mempolicy, &policy, nullptr, 0, buffer.data() + buffer.size() - 1, MPOL_F_ADDR), 0);
  EXPECT_EQ(policy, MPOL_INTERLEAVE);
}

}  // namespace
}  // namespace plait::test
