#pragma once

#include "plait/parallel/buffer_pool.h"
#include "plait/parallel/exchange_context.h"

namespace plait::parallel {

/// Sends each token once to each rank that holds any of the token's experts. That rank copies the token to a row for
/// each of those experts.
class Dispatcher {
 public:
  explicit Dispatcher(const ExchangeContext& context) : context_(context) {}

  void send(const Dispatch& call, Stream stream);
  Received receive(Stream stream);

 private:
  void write_inboxes(Stream stream);
  void receive_from_other_hosts();
  void count_rows();
  void fill_rows(const Received& received, Stream stream);
  Inbox from(int source) const { return context_.windows.inbox(context_.rank, source, round_); }

  const ExchangeContext& context_;
  BufferPool pool_;
  int64_t round_ = 0;
  // Between a send and its receive:
  std::shared_ptr<Route> route_;
  TensorView x_;
  RemoteMessages flags_;
  RemoteMessages bodies_;
};

}  // namespace plait::parallel
