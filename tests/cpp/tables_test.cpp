#include "plait/tables/tables.h"

#include <map>
#include <numeric>

#include "comm/ranks.h"
#include "plait/core/checksum.h"
#include "plait/tables/index/index.h"
#include "support/kernel_test.h"
#include "support/tiny_model.h"

namespace plait::test {
namespace {

TEST(ChecksumTest, EqualsXxh64InAnyPieces) {
  EXPECT_EQ(Checksum::of(""), 0xEF46DB3751D8E999);
  std::vector<uint8_t> bytes(111);
  std::iota(bytes.begin(), bytes.end(), 0);
  for (size_t piece = 1; piece <= bytes.size(); piece += 5) {
    Checksum checksum;
    for (size_t done = 0; done < bytes.size(); done += piece) {
      checksum.add(std::as_bytes(std::span(bytes).subspan(done, std::min(piece, bytes.size() - done))));
    }
    EXPECT_EQ(checksum.value(), 0x666CC5E38345DE58);
  }
}

TEST(IndexTest, KeepsCrowdedAndExtremeKeys) {
  std::mt19937_64 random(1);
  tables::Index index(/*has_scores=*/true);
  std::map<tables::Key, uint32_t> expected;
  for (uint32_t i = 0; i < 6000; ++i) {
    // Two in three crowd the first or last home of a segment.
    const tables::Key key = i % 3 == 0 ? i / 3 : i % 3 == 1 ? ~tables::Key{i / 3} : random();
    ASSERT_EQ(index.find(key), nullptr);
    index.score(key, index.insert(key, tables::EntryKind::counted, expected[key] = i)) = -int64_t{i};
    if (i % 1500 != 1499) continue;
    index.for_each([&](tables::Key each, tables::Entry& entry, int64_t) {
      if (random() % 2 == 0) return;
      expected.erase(each);
      entry.kind = tables::EntryKind::none;
    });
    for (int segment = 0; segment < tables::Index::kSegments; ++segment) index.close_gaps(segment);
  }
  ASSERT_EQ(index.size(), std::ssize(expected));
  for (const auto& [key, place] : expected) {
    const tables::Entry* entry = index.find(key);
    ASSERT_TRUE(entry != nullptr && entry->place == place && index.score(key, *entry) == -int64_t{place});
  }
}

using EmbeddingsTest = KernelTest;

/// Rows that have been drawn, and then updated by each rule from bags of gradients.
Matrix trained_rows(const HostBackend& backend, const Matrix& gradients, UpdateRule::Kind kind) {
  const int64_t width = gradients.columns;
  const std::array<uint32_t, 3> slots{2, 0, 1};
  const std::array<uint64_t, 3> seeds{1, 2, 3};
  const std::array<uint32_t, 4> starts{0, 1, 3, 4};
  const std::array<uint32_t, 4> members{3, 0, 1, 0};
  Matrix values(3, width);
  Matrix state(3, 2 * width, 0.1F);
  backend.draw_rows({{values.data.data(), width}, width, slots, seeds.data(), DrawRowsArgs::Law::normal, 0, 1});
  backend.update_rows({.values = {values.data.data(), width},
                       .state = {state.data.data(), 2 * width},
                       .width = width,
                       .slots = slots,
                       .bags = {.rows = {gradients.data.data(), width}, .members = members.data(), .starts = starts},
                       .rule = {kind, 0.1F, 1e-8F, 0.1F, 0.9F, 0.1F, 0.01F, 0.3F, 0.1F}});
  return values;
}

// The Python tests compare one path with PyTorch and Keras.
TEST_P(EmbeddingsTest, TrainToTheBitsOfEveryOtherPath) {
  using enum UpdateRule::Kind;
  for (const int64_t width : {1, 5, 16, 17, 64, 203}) {
    const Matrix gradients = gaussian(4, width);
    for (const UpdateRule::Kind kind : {sgd, adagrad, rowwise_adagrad, adam, ftrl}) {
      const Matrix ours = trained_rows(host(), gradients, kind);
      const Matrix best = trained_rows(host_backend(), gradients, kind);
      for (size_t i = 0; i < ours.data.size(); ++i)
        ASSERT_NEAR(ours.data[i], best.data[i], kind == rowwise_adagrad ? 1e-6 : 0);
    }
  }
}

TEST_P(EmbeddingsTest, SumBagsAsFloat64Does) {
  const std::array<uint32_t, 4> starts{0, 3, 3, 5};
  const std::array<uint32_t, 5> members{3, 0, 3, 1, 2};
  for (const int64_t width : {1, 5, 16, 17, 64, 203}) {
    Matrix rows = gaussian(4, width);
    const Matrix weights = gaussian(1, 5);
    Matrix out(3, width, 7);
    const SumBagsArgs args{{{rows.data.data(), width}, members.data(), weights.data.data(), starts, 2},
                           width,
                           {out.data.data(), width},
                           /*adds=*/true};
    ASSERT_TRUE(host().sum_bags(args));
    for (int64_t i = 0; i < 3 * width; ++i) {
      double sum = 7;
      for (uint32_t j = starts[i / width]; j < starts[i / width + 1]; ++j)
        sum += 2.0 * weights(0, j) * rows(members[j], i % width);
      ASSERT_NEAR(out.data[i], sum, 1e-5);
    }
    rows(2, width - 1) = INFINITY;
    EXPECT_FALSE(host().sum_bags(args));
  }
}

PLAIT_ON_CPU_PATHS(EmbeddingsTest);

using TableOnDeviceTest = KernelTest;

// A gradient of -1 for each occurrence makes a row count them.
TEST_P(TableOnDeviceTest, CountsOccurrencesWithinASmallBudget) {
  constexpr int64_t kDim = 70;
  constexpr int64_t kIds = 700;
  const Backend& device = find_backend(backend().device);
  const tables::Storage storage({.device_memory = 250 * kDim * sizeof(float)});
  tables::Table table({.dim = kDim, .optimizer = tables::SGD{1}, .initializer = tables::Constant{}},
                      {.storage = storage, .device = on_gpu() ? "cuda" : "cpu"});
  const Matrix minus_ones(kIds, kDim, -1);
  const int64_t bytes = kIds * kDim * sizeof(float);
  std::array<Buffer, 3> memory;
  device.run({}, [&] {
    for (Buffer& buffer : memory) buffer = device.allocate(bytes);
    device.copy(memory[2].data(), minus_ones.data.data(), bytes);
  });
  const tables::Bags bags{TensorView::contiguous(memory[0].data(), DType::int64, {kIds}, device.device)};
  const auto rows_in = [&](const Buffer& buffer) {
    return TensorView::contiguous(buffer.data(), DType::f32, {kIds, kDim}, device.device);
  };

  std::map<int64_t, float> expected;
  const Stream default_stream{.cuda = nullptr};
  for (int step = 0; step < 4; ++step) {
    std::vector<int64_t> ids(kIds);
    for (int64_t& id : ids) id = uniform(0, 1) * uniform(100 * step, 100 * step + 200) * -(int64_t{1} << 50);
    if (step % 2 == 1) table.prefetch(TensorView::contiguous(ids.data(), DType::int64, {kIds}));
    device.run(default_stream, [&] { device.copy(memory[0].data(), ids.data(), kIds * sizeof(int64_t)); });
    table.lookup({.bags = bags, .out = rows_in(memory[1])});
    Matrix rows(kIds, kDim);
    device.run(default_stream, [&] { device.read_back(rows.data.data(), memory[1].data(), bytes); });
    for (int64_t i = 0; i < kIds; ++i) ASSERT_EQ(rows(i, i % kDim), expected[ids[i]]);
    table.accumulate({.bags = bags, .grads = rows_in(memory[2])});
    table.step();
    for (const int64_t id : ids) ++expected[id];
  }
  const tables::Exported exported = table.export_rows();
  ASSERT_EQ(exported.ids.size(), expected.size());
  for (size_t i = 0; const auto& [id, count] : expected) {
    ASSERT_EQ(exported.ids[i], id);
    ASSERT_EQ(exported.rows[++i * kDim - 1], count);
  }
}

PLAIT_ON_EVERY_PATH(TableOnDeviceTest);

TEST(TableTest, CountsOccurrencesOnTwoHostsAndResumesOnOneRank) {
  constexpr int64_t kDim = 200;
  constexpr int64_t kIds = 300;
  constexpr int kSteps = 24;
  const auto ids_of = [](int step, int rank) {
    std::mt19937_64 random(3 * step + rank);
    std::vector<int64_t> ids(rank == 1 && step % 2 == 0 ? 0 : kIds);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % 2000) - 1000;
    return ids;
  };
  // A gradient of -1 for each occurrence makes a row count them, since the id last came.
  std::map<int64_t, std::pair<float, int>> expected;
  for (int step = 0; step < kSteps; ++step) {
    for (int rank = 0; rank < 3; ++rank) {
      for (const int64_t id : ids_of(step, rank)) expected[id] = {expected[id].first + 1, step};
    }
    std::erase_if(expected, [&](const auto& entry) { return step - entry.second.second >= 4; });
  }

  for (const tables::Sharding sharding : {tables::Sharding::rows, tables::Sharding::replicated}) {
    const TemporaryFolder folder;
    const auto storage = [&] { return tables::Storage({900 * kDim * sizeof(float), folder.path() / "rows"}); };
    on_ranks({0, 1, 1}, {}, [&](comm::Communicator& comm) {
      tables::Table table({.dim = kDim,
                           .optimizer = tables::SGD{1},
                           .initializer = tables::Constant{},
                           .evict = tables::BySteps{4, 1},
                           .sharding = sharding},
                          {storage(), &comm});
      const auto view = [](std::vector<int64_t>& ids) {
        return TensorView::contiguous(ids.data(), DType::int64, {std::ssize(ids)});
      };
      for (int step = 0; step < kSteps; ++step) {
        std::vector<int64_t> ids = ids_of(step, comm.rank());
        std::vector<int64_t> coming = ids_of(step + 1, comm.rank());
        Matrix rows(std::ssize(ids), kDim);
        table.lookup({.bags = {view(ids)}, .out = rows.view()});
        table.prefetch(view(coming));
        std::ranges::fill(rows.data, -1);
        table.accumulate({.bags = {view(ids)}, .grads = rows.view()});
        table.step();
        if (step % 8 == 7) table.save(folder.path() / "saved", /*incremental=*/true);
      }
      EXPECT_EQ(table.size(), std::ssize(expected));
    });

    const tables::Exported table = tables::Table::load(folder.path() / "saved", {storage()}).export_rows();
    ASSERT_EQ(table.ids.size(), expected.size());
    for (size_t i = 0; const auto& [id, seen] : expected) {
      ASSERT_EQ(table.ids[i], id);
      ASSERT_EQ(table.rows[++i * kDim - 1], seen.first);
    }
  }
}

}  // namespace
}  // namespace plait::test
