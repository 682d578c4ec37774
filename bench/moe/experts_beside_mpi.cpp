// Times dispatch plus combine beside permute, MPI_Alltoallv and unpermute: mpirun -n N PROGRAM ROUNDS NAME:TOKENS...
// The name is "exchange", or to time MXFP8's encoding, "e4m3" or "e5m2".
// The experts do nothing. MPI's side is spared regrouping its rows by expert, which a real layer would need.

#include <plait/ops/ops.h>
#include <plait/parallel/parallel.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <random>

#include "../turns.h"

namespace {

using plait::DType;
using plait::TensorView;

constexpr int64_t kHidden = 7168;
constexpr int64_t kExperts = 64;
constexpr int64_t kTopK = 8;
constexpr plait::Stream kOneThread{1};

TensorView rows_of(std::vector<uint16_t>& values, int64_t rows) {
  return TensorView::contiguous(values.data(), DType::bf16, {rows, kHidden});
}

/// The displacements that go with counts.
std::vector<int> starts_of(const std::vector<int>& counts) {
  std::vector<int> starts(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
  return starts;
}

void race(plait::comm::Communicator& comm, const std::string& name, int64_t tokens, int rounds) {
  const int64_t pairs = tokens * kTopK;
  std::mt19937 random(comm.rank());
  std::vector<uint16_t> x(tokens * kHidden);
  std::ranges::generate(x, [&] { return 0x3F00 + random() % 0x100; });
  std::vector<int32_t> ids;
  std::vector<int32_t> experts(kExperts);
  std::iota(experts.begin(), experts.end(), 0);
  for (int64_t token = 0; token < tokens; ++token) std::ranges::sample(experts, std::back_inserter(ids), kTopK, random);
  std::vector<float> weights(pairs, 0.1F);
  const auto by_pair = [&](void* data, DType dtype) { return TensorView::contiguous(data, dtype, {tokens, kTopK}); };

  std::vector<uint16_t> ours(x.size());
  plait::parallel::ExpertExchange exchange(comm, {kExperts, kHidden, kTopK, tokens});
  const auto with_plait = [&] {
    const auto received = exchange.dispatch({rows_of(x, tokens), by_pair(ids.data(), DType::int32)}, kOneThread);
    exchange.combine(received, {received.rows, rows_of(ours, tokens), by_pair(weights.data(), DType::f32)}, kOneThread);
  };

  std::vector<uint16_t> theirs(x.size());
  std::vector<uint16_t> sorted(pairs * kHidden);
  std::vector<uint16_t> arrived(2 * sorted.size());
  std::vector<int32_t> row_of(pairs);
  const auto with_mpi = [&] {
    std::vector<int> counts(kExperts);
    std::vector<int> their_counts(kExperts);
    plait::ops::moe_permute(
        {rows_of(x, tokens), by_pair(ids.data(), DType::int32), rows_of(sorted, pairs),
         by_pair(row_of.data(), DType::int32), TensorView::contiguous(counts.data(), DType::int32, {kExperts})},
        kOneThread);
    const int local = kExperts / comm.size();
    MPI_Alltoall(counts.data(), local, MPI_INT, their_counts.data(), local, MPI_INT, MPI_COMM_WORLD);
    std::vector<int> sent(comm.size());
    std::vector<int> got(comm.size());
    for (int expert = 0; expert < kExperts; ++expert) {
      sent[expert / local] += counts[expert] * kHidden;
      got[expert / local] += their_counts[expert] * kHidden;
    }
    MPI_Alltoallv(sorted.data(), sent.data(), starts_of(sent).data(), MPI_UINT16_T, arrived.data(), got.data(),
                  starts_of(got).data(), MPI_UINT16_T, MPI_COMM_WORLD);
    MPI_Alltoallv(arrived.data(), got.data(), starts_of(got).data(), MPI_UINT16_T, sorted.data(), sent.data(),
                  starts_of(sent).data(), MPI_UINT16_T, MPI_COMM_WORLD);
    plait::ops::moe_unpermute({rows_of(sorted, pairs), by_pair(row_of.data(), DType::int32), rows_of(theirs, tokens),
                               by_pair(weights.data(), DType::f32)},
                              kOneThread);
  };

  // A row for each pair, there and back.
  const auto with_memcpy = [&] {
    std::memcpy(arrived.data(), sorted.data(), 2 * sorted.size());
    std::memcpy(sorted.data(), arrived.data(), 2 * sorted.size());
  };

  with_plait();
  with_mpi();
  if (ours != theirs) throw plait::Error("the two sides differ");
  take_turns(name, tokens,
             std::array<Contender, 3>{{{"mpi", with_mpi}, {"plait", with_plait}, {"memcpy", with_memcpy}}}, rounds);
}

void race_encoding(const std::string& name, int64_t tokens, int rounds) {
  std::mt19937 random;
  std::vector<uint16_t> x(tokens * kHidden);
  std::ranges::generate(x, [&] { return std::bit_cast<uint32_t>(std::normal_distribution<float>()(random)) >> 16; });
  std::vector<uint16_t> out(x.size());
  std::vector<uint8_t> scales(x.size() / 32);
  const plait::ops::Quantize call{
      rows_of(x, tokens),
      {TensorView::contiguous(out.data(), name == "e4m3" ? DType::e4m3 : DType::e5m2, {tokens, kHidden}),
       TensorView::contiguous(scales.data(), DType::e8m0, {tokens, kHidden / 32})},
      true};
  const auto with_memcpy = [&] { std::memcpy(out.data(), x.data(), 2 * x.size()); };
  take_turns(
      name, tokens,
      std::array<Contender, 2>{{{"plait", [&] { plait::ops::quantize(call, kOneThread); }}, {"memcpy", with_memcpy}}},
      rounds);
}

}  // namespace

int main(int count, char** arguments) try {
  MPI_Init(nullptr, nullptr);
  plait::comm::Communicator comm = plait::comm::init();
  for (const std::string item : std::span(arguments, count).subspan(2)) {
    const size_t colon = item.find(':');
    const auto [name, tokens] = std::pair(item.substr(0, colon), std::stoll(item.substr(colon + 1)));
    const int rounds = std::stoi(arguments[1]);
    name == "exchange" ? race(comm, name, tokens, rounds) : race_encoding(name, tokens, rounds);
  }
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
