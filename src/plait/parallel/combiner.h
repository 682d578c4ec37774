#pragma once

#include "plait/parallel/link.h"

namespace plait::parallel {

/// Writes experts' results to their tokens' ranks, which add them up. A rank's own are read where they lie.
class Combiner {
 public:
  explicit Combiner(const Link& link) : link_(link) {}

  void send(const std::shared_ptr<const Route>& route, const Combine& call, Stream stream);
  void receive(Stream stream);

 private:
  void check(const Route* route, const Combine& call) const;
  void send_to(int peer, const Backend& backend);
  void expect_from(int remote_peer);
  const std::byte* result_of(int64_t pair) const;
  Flag& flag_of(int source) const { return link_.windows.combine_flag(link_.rank, source, round_); }
  std::byte* slot(int owner, int64_t index) const {
    return link_.windows.results(owner, round_) + index * link_.records.plain_bytes();
  }

  const Link& link_;
  int64_t round_ = 0;
  // Between a send and its receive:
  std::shared_ptr<const Route> route_;
  Combine call_;
  Mail mail_;
};

}  // namespace plait::parallel
