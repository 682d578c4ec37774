// Dispatch and combine, and the fused matmuls, against what one process would compute.

#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "../support/tiny_model.h"
#include "plait/parallel/parallel.h"
#include "ranks.h"

namespace plait::parallel {
namespace {

constexpr int64_t kHidden = 19;
constexpr int64_t kTopK = 3;
constexpr int64_t kMostTokens = 9;

/// What one rank brings to one round, which any rank can work out. Numbers are small, so that sums are exact.
struct Load {
  Load(int rank, int round, int64_t experts) {
    std::minstd_rand dice(1 + 64 * round + rank);
    dice.discard(3);
    tokens = dice() % 4 == 0 ? 0 : static_cast<int64_t>(dice() % (kMostTokens + 1));
    const int64_t popular = round % 3 == 0 ? 1 + round % experts : experts;
    for (int64_t i = 0; i < tokens * kHidden; ++i) x.push_back(static_cast<float>(dice() % 64));
    for (int64_t pair = 0; pair < tokens * kTopK; ++pair) {
      ids.push_back(static_cast<int32_t>(dice() % (popular + 1)) - 1);
      mask.push_back(dice() % 5 > 0);
      weights.push_back(static_cast<float>(dice() % 8) / 4);
    }
  }

  int32_t expert(int64_t pair) const { return mask[pair] != 0 ? ids[pair] : -1; }

  int64_t tokens;
  std::vector<float> x;
  std::vector<int32_t> ids;
  std::vector<uint8_t> mask;
  std::vector<float> weights;
};

/// One round on one rank. Expert e adds e to its rows.
class Round {
 public:
  Round(const comm::Communicator& comm, int round, int64_t experts)
      : rank_(comm.rank()),
        ranks_(comm.size()),
        round_(round),
        experts_(experts),
        own_(rank_, round, experts),
        out_(own_.x.size(), -1) {}

  void send_dispatch(ExpertExchange& exchange) {
    exchange.send_dispatch({view(own_.x, DType::f32, kHidden), view(own_.ids, DType::int32, kTopK),
                            view(own_.mask, DType::boolean, kTopK)},
                           {1});
  }

  void run_experts(ExpertExchange& exchange) {
    received_ = exchange.receive_dispatch({1});
    std::vector<Load> loads;
    loads.reserve(ranks_);
    for (int source = 0; source < ranks_; ++source) loads.emplace_back(source, round_, experts_);
    std::vector<float> rows;
    std::vector<int32_t> origin;
    std::vector<int32_t> ends;
    for (int64_t expert = rank_ * experts_ / ranks_; expert < (rank_ + 1) * experts_ / ranks_; ++expert) {
      for (int source = 0; source < ranks_; ++source) {
        for (int pair = 0; pair < loads[source].tokens * kTopK; ++pair) {
          if (loads[source].expert(pair) != expert) continue;
          origin.insert(origin.end(), {source, pair / int{kTopK}, pair % int{kTopK}});
          for (const float value : std::span(loads[source].x).subspan(pair / kTopK * kHidden, kHidden)) {
            rows.push_back(value);
            results_.push_back(value + static_cast<float>(expert));
          }
        }
        ends.push_back(static_cast<int32_t>(origin.size() / 3));
      }
    }
    EXPECT_EQ(elements<float>(received_.rows), rows);
    EXPECT_EQ(elements<int32_t>(received_.origin), origin);
    EXPECT_EQ(elements<int32_t>(received_.ends), ends);
  }

  void send_combine(ExpertExchange& exchange) {
    exchange.send_combine(received_,
                          {view(results_, DType::f32, kHidden), view(out_, DType::f32, kHidden),
                           view(own_.weights, DType::f32, kTopK), view(own_.x, DType::f32, kHidden)},
                          {1});
  }

  void check_sums(ExpertExchange& exchange) {
    exchange.receive_combine({1});
    std::vector<float> expected = own_.x;
    for (int64_t pair = 0; pair < own_.tokens * kTopK; ++pair) {
      for (int64_t i = pair / kTopK * kHidden; own_.expert(pair) >= 0 && i < (pair / kTopK + 1) * kHidden; ++i) {
        expected[i] += own_.weights[pair] * (own_.x[i] + static_cast<float>(own_.expert(pair)));
      }
    }
    EXPECT_EQ(out_, expected);
  }

 private:
  static TensorView view(auto& values, DType dtype, int64_t width) {
    return TensorView::contiguous(values.data(), dtype, {std::ssize(values) / width, width});
  }

  template <class T>
  static std::vector<T> elements(const TensorView& tensor) {
    return {static_cast<const T*>(tensor.data), static_cast<const T*>(tensor.data) + tensor.size()};
  }

  int rank_;
  int ranks_;
  int round_;
  int64_t experts_;
  Load own_;
  Received received_;
  std::vector<float> results_;
  std::vector<float> out_;
};

void run_rounds(const std::vector<int>& hosts, int rounds) {
  test::on_ranks(hosts, {}, [&](comm::Communicator& comm) {
    const int64_t experts = 2 * int64_t{comm.size()};
    ExpertExchange exchange(comm, {experts, kHidden, kTopK, kMostTokens, DType::f32});
    std::minstd_rand dice(comm.rank() + 1);
    for (int number = 0; number < rounds && !testing::Test::HasFailure(); number += 2) {
      // Two batches overlap, or else their dispatches follow one another, and then their combines in reverse.
      constexpr std::array kSteps{&Round::send_dispatch, &Round::run_experts, &Round::send_combine, &Round::check_sums};
      std::array batches{Round(comm, number, experts), Round(comm, number + 1, experts)};
      std::array<int, 2> done{};
      for (const char batch : std::string_view(number % 4 == 0 ? "00100111" : "00111100")) {
        if (dice() % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(dice() % 2000));
        (batches[batch - '0'].*kSteps[done[batch - '0']++])(exchange);
      }
    }
  });
}

TEST(Exchange, SeededRoundsEqualOneProcessOnOneHost) {
  for (int ranks = 1; ranks <= 8; ++ranks) run_rounds(test::one_host(ranks), 300);
}

TEST(Exchange, SeededRoundsEqualOneProcessAcrossHosts) {
  for (const std::vector<int>& hosts : {std::vector{0, 1}, {0, 0, 1, 1}, {0, 1, 1, 2, 1}}) run_rounds(hosts, 100);
}

TEST(FusedMatmuls, EqualTheirDefinitionsWithAndWithoutTiles) {
  constexpr int64_t kBlock = 391;
  constexpr int64_t kInner = 5;
  constexpr int64_t kColumns = 7;
  const auto a_of = [](int rank, int64_t row, int64_t k) { return static_cast<float>((rank + row * 3 + k) % 11); };
  const auto b_of = [](int rank, int64_t k, int64_t column) {
    return static_cast<float>((rank * 2 + k + column * 5) % 7);
  };
  for (const std::vector<int>& hosts : {test::one_host(1), test::one_host(3), {0, 1, 1}}) {
    test::on_ranks(hosts, {}, [&](comm::Communicator& comm) {
      const auto [rank, rows] = std::pair(comm.rank(), comm.size() * kBlock);
      std::vector<float> a(rows * kInner);
      std::vector<float> b(kInner * kColumns);
      std::vector<float> bias(kColumns, 0.5F);
      for (int64_t i = 0; i < std::ssize(a); ++i) a[i] = a_of(rank, i / kInner, i % kInner);
      for (int64_t i = 0; i < std::ssize(b); ++i) b[i] = b_of(rank, i / kColumns, i % kColumns);
      const auto run = [&](auto* function, int64_t a_rows, int64_t out_rows) {
        std::vector<float> out(out_rows * kColumns);
        function({TensorView::contiguous(a.data(), DType::f32, {a_rows, kInner}),
                  TensorView::contiguous(b.data(), DType::f32, {kInner, kColumns}),
                  TensorView::contiguous(out.data(), DType::f32, {out_rows, kColumns}),
                  TensorView::contiguous(bias.data(), DType::f32, {kColumns})},
                 comm, {1});
        return out;
      };
      std::vector<float> scattered(kBlock * kColumns, 0.5F);
      std::vector<float> gathered(rows * kColumns, 0.5F);
      for (int peer = 0; peer < comm.size(); ++peer) {
        for (int64_t i = 0; i < kBlock * kColumns * kInner; ++i) {
          const auto [cell, k] = std::pair(i / kInner, i % kInner);
          scattered[cell] += a_of(peer, rank * kBlock + cell / kColumns, k) * b_of(peer, k, cell % kColumns);
          gathered[peer * kBlock * kColumns + cell] += a_of(peer, cell / kColumns, k) * b_of(rank, k, cell % kColumns);
        }
      }
      EXPECT_TRUE(run(matmul_reduce_scatter, rows, kBlock) == scattered);
      EXPECT_TRUE(run(all_gather_matmul, kBlock, rows) == gathered);
    });
  }
}

TEST(SplitModel, GeneratesOneRanksTokensOnOneHostAndOnTwo) {
  const auto check = [](const test::RandomModel& model) {
    const std::vector<TokenIds> prompts{{5, 6, 7}, TokenIds(300, 9)};
    const GenerateOptions options{.max_new_tokens = 8, .num_beams = 2};
    const std::vector<Result> expected = Generator(model.path(), {.threads = 1}).generate(prompts, options);
    for (const std::vector<int>& hosts : {test::one_host(2), {0, 1}, {0, 1, 1}, {0, 0, 1, 1}}) {
      test::on_ranks(hosts, {}, [&](comm::Communicator& comm) {
        Generator generator(model.path(), {.kv_memory = 1 << 22, .threads = 1, .comm = &comm});
        if (comm.size() == 3 && comm.rank() > 0) return static_cast<void>(generator.follow().wait());
        const std::vector<Result> results = generator.generate(prompts, options);
        for (const int index : {0, 1}) EXPECT_EQ(results[index].tokens, expected[index].tokens);
      });
    }
  };
  check(test::TinyModel());
  check(test::TinyT5());
}

}  // namespace
}  // namespace plait::parallel
