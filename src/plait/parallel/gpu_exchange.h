#pragma once

#include "plait/comm/communicator_control.h"
#include "plait/parallel/route.h"
#include "plait/parallel/token_format.h"

namespace plait::parallel {

/// Dispatch and combine between GPUs. The hosts tell each other where the pairs go, so each side knows every size, and
/// the rows then travel in one all-to-all. As on CPUs, a token goes once to each rank that needs it.
class GpuExchange {
 public:
  GpuExchange(comm::Communicator& comm, const ExchangeOptions& options, NamedDevice device);

  void send_dispatch(const Dispatch& call, Stream stream);
  Received receive_dispatch();
  void send_combine(const Route* route, const Combine& call, Stream stream);
  void receive_combine();

 private:
  /// The records of one dispatch.
  struct Records {
    std::vector<int32_t> sent_tokens;  // In the order of their ranks.
    std::vector<int64_t> sent;         // How many go to each rank.
    std::vector<int64_t> received;
    // For each row that this rank will have:
    std::vector<int32_t> of_row;
    std::vector<int32_t> expert_of_row;
  };

  ops::Checker checker_for(std::string_view operation, const char* name, const TensorView& first, Stream stream) const;
  Records exchange_pairs(const std::shared_ptr<Route>& shared);
  Buffer pack(const TensorView& x, std::span<const int32_t> tokens) const;
  void unpack(const Buffer& arrived, const Records& records) const;
  /// Sends `sent[peer]` rows of `row_bytes` to each rank. Sets `work`, and returns the rows that arrive.
  Buffer all_to_all(const Buffer& rows, int64_t row_bytes, std::vector<int64_t> sent, std::vector<int64_t> received,
                    std::optional<comm::Work>& work) const;
  Buffer upload(std::span<const int32_t> indices) const;
  /// One part of each of `count` records.
  TensorView part_of(const Buffer& records, int64_t count, int64_t offset, DType dtype, int64_t width) const;
  /// How many of a route's pairs go to a rank.
  int64_t pairs_to(const Route& route, int peer) const;
  /// The received rows that came from a rank, in the order of their slots there.
  std::vector<int32_t> rows_from(const Route& route, int source) const;

  comm::Communicator& comm_;
  const ExchangeOptions options_;
  const Backend& backend_;
  const int gpu_;
  const int64_t serial_ = next_exchange_serial();
  const int ranks_ = comm_.size();
  const int64_t local_experts_ = options_.num_experts / ranks_;
  const TokenFormat format_{options_};
  const int64_t record_bytes_ = round_up(format_.bytes(), 16);  // So that kernels can move 16 bytes at a time.
  Buffer smooth_;                                               // The local experts' rows.
  int64_t round_ = 0;
  // Between a send and its receive:
  Received received_;
  std::optional<comm::Work> dispatching_;
  std::optional<comm::Work> combining_;
};

}  // namespace plait::parallel
