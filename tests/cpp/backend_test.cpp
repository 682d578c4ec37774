#include "plait/backend/backend.h"

#include "support/kernel_test.h"
#include "support/tiny_model.h"

namespace plait::test {
namespace {

TEST(Backend, AMissingKernelIsAnErrorThatNamesItAndTheDevice) {
  const Backend gpu(Device::cuda, "bare");
  EXPECT_FALSE(gpu.matmul);
  EXPECT_TRUE(throws<Error>([&] { gpu.allocate(1); }, "there is no allocate kernel for the GPU"));
  EXPECT_TRUE(throws<Error>([&] { gpu.matmul({}); }, "there is no matmul kernel for the GPU"));
  EXPECT_TRUE(throws<Error>([&] { gpu.sinkhorn({}); }, "there is no sinkhorn kernel for the GPU"));
  EXPECT_TRUE(throws<Error>([] { HostBackend("bare").combine({}); }, "there is no combine kernel for the CPU"));
}

TEST(Backend, AKernelRunsOnceItIsProvided) {
  Backend backend(Device::cpu, "bare");
  backend.page_bytes = [](const KvPages& pages) { return 2 * pages.heads; };
  EXPECT_TRUE(backend.page_bytes);
  EXPECT_EQ(backend.page_bytes({.heads = 21}), 42);
}

using BackendTest = KernelTest;

TEST_P(BackendTest, HoldsAFormatInItsBitsOrRefusesItByName) {
  struct Case {
    WeightFormat format;
    std::string name;
    int64_t bytes;  // Of 256 weights, or 0 if no back end takes them.
    int64_t gpu_bytes = bytes;
  };
  const std::vector<Case> cases{
      {kF32Weights, "f32", 1024},
      {kBf16Weights, "bf16", 512},
      {kF16Weights, "f16", 512},
      {kInt8Weights, "int8", 256 + 16},
      {kInt4Weights, "int4", 128 + 8 + 2, 128 + 8 + 4},
      {{{NumberType::Kind::floating, 8}}, "f8 elements", 0},
      {{integer_number(8), {kF16Number, 8}}, "int8 elements, f16 scales per 8", 0},
      {{integer_number(3), {kF16Number, 128}, {}, Shift::zero_point},
       "int3 elements, f16 scales per 128, zero points",
       96 + 4 + 2,
       128 + 16 + 8},
      {{integer_number(4), {integer_number(8), 32}, {kF16Number, 256}, Shift::minimum},
       "int4 elements, int8 scales per 32, f16 super-scales per 256, minima",
       128 + 16 + 4,
       128 + 16 + 8},
  };
  for (const auto& [format, name, bytes, gpu_bytes] : cases) {
    const PackedMatrix matrix{.format = format, .outputs = 64, .inputs = 256};
    if (bytes == 0) {
      EXPECT_TRUE(throws<InvalidArgument>([&] { backend().packed_bytes(matrix); }, "weight format \"" + name + '"'));
    } else {
      EXPECT_EQ(backend().packed_bytes(matrix), 64 * (on_gpu() ? gpu_bytes : bytes) + (format.has_gains ? 256 * 4 : 0))
          << name;
    }
  }
}

TEST_P(BackendTest, ARowHasScalesForItsOwnBlocksOnly) {
  if (on_gpu()) return;
  EXPECT_EQ(backend().packed_bytes({.format = kInt8Weights, .outputs = 64, .inputs = 576}), 64 * (576 + 2 * 18));
}

PLAIT_ON_EVERY_PATH(BackendTest);

}  // namespace
}  // namespace plait::test
