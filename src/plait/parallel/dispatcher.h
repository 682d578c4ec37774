#pragma once

#include "plait/parallel/link.h"
#include "plait/parallel/pool.h"

namespace plait::parallel {

/// Sends each token once to each rank that has an expert of it, where it is copied to a row for each such expert.
class Dispatcher {
 public:
  explicit Dispatcher(const Link& link) : link_(link) {}

  void send(const Dispatch& call, Stream stream);
  Received receive(Stream stream);

 private:
  void check(const Dispatch& call) const;
  void sort_pairs(const Dispatch& call);
  void write_inboxes(Stream stream);
  void receive_from_other_hosts();
  void count_rows();
  void fill_rows(const Received& received, Stream stream);
  Inbox from(int source) const { return link_.windows.inbox(link_.rank, source, round_); }

  const Link& link_;
  Pool pool_;
  int64_t round_ = 0;
  // Between a send and its receive:
  std::shared_ptr<Route> route_;
  TensorView x_;
  Mail flags_;
  Mail bodies_;
};

}  // namespace plait::parallel
