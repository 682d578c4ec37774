#include "plait/parallel/dispatcher.h"

#include <numeric>

#include "plait/core/threads.h"
#include "plait/ops/checker.h"

namespace plait::parallel {
namespace {

enum Tag : uint8_t { flag_tag, body_tag };

/// The two parts of an inbox that its flag says are in use.
std::array<comm::Output, 2> body_of(const Inbox& inbox) {
  const int64_t tokens = inbox.flag.payload[0];
  return {{{inbox.entries, tokens * inbox.entry_size, DType::int32},
           {inbox.records, tokens * inbox.record_stride, DType::uint8}}};
}

}  // namespace

void Dispatcher::send(const Dispatch& call, Stream stream) {
  const ops::Checker check("dispatch");
  check.that(!route_, "the last one has not been received yet");
  check.that(!call.allocate, "allocate is only for a GPU");
  route_ = start_route(check, call, context_.options, context_.serial, ++round_);
  x_ = call.x;
  write_inboxes(stream);
  for (int peer = 0; peer < context_.ranks; ++peer) {
    const Inbox inbox = context_.windows.inbox(peer, context_.rank, round_);
    if (context_.windows.is_local(peer)) {
      context_.windows.raise(inbox.flag, peer, round_);
    } else {
      flags_.sends.push_back({inbox.flag.payload, peer, flag_tag});
      flags_.recvs.push_back({from(peer).flag.payload, peer, flag_tag});
      for (const comm::Output& part : body_of(inbox)) bodies_.sends.push_back({part, peer, body_tag});
    }
  }
  flags_.start(context_.comm);
  bodies_.start(context_.comm);
}

void Dispatcher::write_inboxes(Stream stream) {
  const int64_t tokens = x_.shape[0];
  const int64_t top_k = context_.options.top_k;
  const TokenFormat& format = context_.format;
  std::vector<int64_t> filled(context_.ranks);
  std::vector<int64_t> last_token(context_.ranks, -1);
  std::vector<std::byte*> places(tokens * top_k);  // Set for each pair that brings its token to a rank.
  for (int64_t pair = 0; pair < tokens * top_k; ++pair) {
    if (route_->experts[pair] < 0) continue;
    const int64_t token = pair / top_k;
    const auto peer = static_cast<int>(route_->experts[pair] / context_.local_experts);
    const Inbox inbox = context_.windows.inbox(peer, context_.rank, round_);
    if (std::exchange(last_token[peer], token) != token) {
      int32_t* entry = inbox.entry(filled[peer]);
      entry[0] = static_cast<int32_t>(token);
      std::fill_n(entry + 1, top_k, -1);
      if (peer != context_.rank || !format.travels_plain()) places[pair] = inbox.record(filled[peer]);
      ++filled[peer];
    }
    inbox.entry(filled[peer] - 1)[1 + pair % top_k] =
        static_cast<int32_t>(route_->experts[pair] % context_.local_experts);
  }
  for (int peer = 0; peer < context_.ranks; ++peer) {
    context_.windows.inbox(peer, context_.rank, round_).flag.payload = {
        filled[peer], route_->first_slots[peer * context_.local_experts]};
  }
  ops::launch(stream, x_.size(), [&](const Backend&) {
    parallel_for(tokens, [&](int64_t token) {
      const std::byte* first = nullptr;
      for (std::byte* place : std::span(places).subspan(token * top_k, top_k)) {
        if (place == nullptr) continue;
        first != nullptr ? static_cast<void>(std::memcpy(place, first, format.bytes()))
                         : format.write(place, x_.address(token));
        first = place;
      }
    });
  });
}

Received Dispatcher::receive(Stream stream) {
  require(route_ != nullptr, "dispatch: nothing has been sent");
  receive_from_other_hosts();
  context_.await_neighbours("dispatch", round_, [&](int peer) -> const ReadyFlag& { return from(peer).flag; });
  count_rows();

  Route& route = *route_;
  const TokenFormat& format = context_.format;
  const int64_t rows = route.bounds.back();
  const int64_t scales_at = round_up(rows * format.row_bytes(), kCacheLine);
  route.rows = pool_.take(scales_at + rows * format.scale_bytes());
  Received received = received_by(route_);
  received.rows = TensorView::contiguous(route.rows.get(), format.dtype(), {rows, context_.options.hidden});
  if (format.scales() > 0) {
    received.scales =
        TensorView::contiguous(route.rows.get() + scales_at, format.scale_dtype(), {rows, format.scales()});
  }
  fill_rows(received, stream);
  route_.reset();
  return received;
}

void Dispatcher::receive_from_other_hosts() {
  flags_.wait();
  for (int peer = 0; peer < context_.ranks; ++peer) {
    if (context_.windows.is_local(peer)) continue;
    for (const comm::Output& part : body_of(from(peer))) bodies_.recvs.push_back({part, peer, body_tag});
  }
  bodies_.start(context_.comm);
  bodies_.wait();
}

void Dispatcher::count_rows() {
  Route& route = *route_;
  route.bounds.resize(context_.options.num_experts + 1);
  route.counts.resize(context_.local_experts);
  for (int source = 0; source < context_.ranks; ++source) {
    const Inbox inbox = from(source);
    route.return_slots.push_back(inbox.flag.payload[1]);
    for (int64_t index = 0; index < inbox.flag.payload[0]; ++index) {
      for (const int32_t expert : std::span(inbox.entry(index) + 1, context_.options.top_k)) {
        if (expert < 0) continue;
        ++route.bounds[1 + expert * context_.ranks + source];
        ++route.counts[expert];
      }
    }
  }
  std::partial_sum(route.bounds.begin(), route.bounds.end(), route.bounds.begin());
}

// Rows are filled record by record, so that each record is read from another core's cache only once.
void Dispatcher::fill_rows(const Received& received, Stream stream) {
  struct ReceivedToken {
    const std::byte* record;
    int32_t* entry;
  };
  const int64_t top_k = context_.options.top_k;
  std::vector<ReceivedToken> arrivals;
  std::vector<int32_t> rows;  // For each arrival and k.
  std::vector<int32_t> next = route_->bounds;
  for (int source = 0; source < context_.ranks; ++source) {
    const Inbox inbox = from(source);
    const bool in_x = source == context_.rank && context_.format.travels_plain();
    for (int64_t index = 0; index < inbox.flag.payload[0]; ++index) {
      int32_t* entry = inbox.entry(index);
      arrivals.push_back({in_x ? x_.address(entry[0]) : inbox.record(index), entry});
      for (int32_t k = 0; k < top_k; ++k) {
        rows.push_back(entry[1 + k] >= 0 ? next[entry[1 + k] * context_.ranks + source]++ : -1);
        if (rows.back() >= 0)
          std::ranges::copy(std::array{source, entry[0], k}, &route_->origin[3 * int64_t{rows.back()}]);
      }
    }
  }
  ops::launch(stream, received.rows.size(), [&](const Backend&) {
    parallel_for(std::ssize(arrivals), [&](int64_t index) {
      for (int64_t k = 0; k < top_k; ++k) {
        const int32_t row = rows[index * top_k + k];
        if (row < 0) continue;
        context_.format.read(arrivals[index].record,
                             context_.rank * context_.local_experts + arrivals[index].entry[1 + k],
                             received.rows.address(row), received.scales.address(row));
      }
    });
  });
}

}  // namespace plait::parallel
