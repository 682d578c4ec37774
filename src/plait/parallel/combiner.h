#pragma once

#include "plait/parallel/exchange_context.h"

namespace plait::parallel {

/// Writes experts' results to their tokens' ranks, which add them up. Results for a rank's own tokens are read straight
/// from `expert_out`.
class Combiner {
 public:
  explicit Combiner(const ExchangeContext& context) : context_(context) {}

  void send(const std::shared_ptr<const Route>& route, const Combine& call, Stream stream);
  void receive(Stream stream);

 private:
  void send_to(int peer, const Backend& backend);
  void expect_from(int remote_peer);
  const std::byte* result_of(int64_t pair) const;
  ReadyFlag& flag_of(int source) const { return context_.windows.combine_flag(context_.rank, source, round_); }
  std::byte* slot(int owner, int64_t index) const {
    return context_.windows.results(owner, round_) + index * context_.format.plain_bytes();
  }

  const ExchangeContext& context_;
  int64_t round_ = 0;
  // Between a send and its receive:
  std::shared_ptr<const Route> route_;
  Combine call_;
  RemoteMessages messages_;
};

}  // namespace plait::parallel
