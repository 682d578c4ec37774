#include "plait/comm/p2p/matcher.h"

#include <algorithm>

#include "plait/comm/collective/element_ops.h"

namespace plait::comm {
namespace {

/// Takes the next bytes of an item.
std::span<std::byte> advance(P2pBatch::Item& item, int64_t bytes) {
  const int64_t start = std::exchange(item.moved_bytes, item.moved_bytes + bytes);
  ++item.batch->moves;
  return {static_cast<std::byte*>(item.elements.data) + start, static_cast<size_t>(bytes)};
}

}  // namespace

Matcher::PeerState& Matcher::state_of(int peer) {
  PeerState& state = peers_[peer];
  if (!state.pipe) state.pipe = Pipe::open(group_, peer);
  return state;
}

void Matcher::add(const CallContext& context, P2pBatch& batch) {
  for (Item& item : batch.items) {
    if (item.sending) {
      item.message = ++messages_;
      state_of(item.peer).outbox.push_back(&item);
    } else {
      add_receive(context, item);
    }
  }
}

void Matcher::add_receive(const CallContext& context, Item& item) {
  const Interval peers = item.peer == kAnyRank ? Interval{0, group_.size()} : Interval{item.peer, item.peer + 1};
  for (auto peer = static_cast<int>(peers.begin); peer < peers.end; ++peer) {
    auto& offers = state_of(peer).offers;
    const auto earliest = offers.lower_bound(item.tag);
    if (earliest == offers.end() || earliest->first != item.tag) continue;
    return match(context, item, peer, offers.extract(earliest).mapped());
  }
  receives_.emplace(item.tag, &item);
  ++unmatched_receives(item.peer);
}

void Matcher::match(const CallContext& context, Item& item, int peer, const Frame& offer) {
  if (offer.count != item.elements.count || offer.dtype != item.elements.dtype || offer.on_gpu != item.on_gpu) {
    const auto place = [](bool on_gpu) { return on_gpu ? ") on a GPU" : ")"; };
    watchdog_.fail(context, concat("the ranks disagree: rank ", peer, " called send(count=", offer.count,
                                   ", dtype=", offer.dtype, ", tag=", offer.tag, place(offer.on_gpu), ", but rank ",
                                   group_.rank(), " called recv(count=", item.elements.count,
                                   ", dtype=", item.elements.dtype, ", tag=", item.tag, place(item.on_gpu)));
  }
  item.peer = peer;
  item.message = offer.message;
  state_of(peer).outbox.push_back(&item);
}

void Matcher::progress(const CallContext& context) {
  for (auto& [peer, state] : peers_) {
    Pipe& pipe = *state.pipe;
    // Reading only what is expected leaves no receive open on a network afterwards.
    for (bool moved = true; std::exchange(moved, false);) {
      if (Frame* frame = state.outbox.empty() ? nullptr : pipe.writable()) {
        write(state, *frame);
        pipe.write();
        moved = true;
      }
      if (Frame* frame = state.expects_frames() || unmatched_from_any_ > 0 ? pipe.readable() : nullptr) {
        read(context, peer, state, *frame);
        pipe.consume();
        moved = true;
      }
    }
    if (!state.flushing.empty() && pipe.flushed()) {
      for (Item* item : std::exchange(state.flushing, {})) item->done = true;
    }
    if ((state.expects_frames() || !state.outbox.empty() || !state.flushing.empty()) && pipe.broken())
      watchdog_.fail_transfer(context, peer);
  }
}

void Matcher::read(const CallContext& context, int peer, PeerState& state, Frame& frame) {
  if (frame.kind == Frame::Kind::offer) {
    const auto [first, last] = receives_.equal_range(frame.tag);
    const auto earliest = std::find_if(
        first, last, [&](const auto& entry) { return entry.second->peer == peer || entry.second->peer == kAnyRank; });
    if (earliest == last) {
      state.offers.emplace(frame.tag, frame);
    } else {
      Item& item = *receives_.extract(earliest).mapped();
      --unmatched_receives(item.peer);
      match(context, item, peer, frame);
    }
  } else if (frame.kind == Frame::Kind::accept) {
    Item* item = state.offered.extract(frame.message).mapped();
    item->accepted = true;
    state.outbox.push_back(item);
  } else {
    Item& item = *state.arriving.at(frame.message);
    copy(advance(item, frame.bytes), frame.data());
    item.done = item.moved_bytes == item.bytes_to_move();
    if (item.done) state.arriving.erase(frame.message);
  }
}

void Matcher::write(PeerState& state, Frame& frame) {
  Item& item = *state.outbox.front();
  if (!item.sending) {
    frame = {Frame::Kind::accept, item.message};
    state.arriving[item.message] = &item;
  } else if (!item.accepted) {
    frame = {Frame::Kind::offer, item.message, 0, item.tag, item.elements.count, item.elements.dtype, item.on_gpu};
    state.offered[item.message] = &item;
  } else {
    frame = {Frame::Kind::data, item.message,
             std::min(state.pipe->capacity(), item.bytes_to_move() - item.moved_bytes)};
    copy({frame.data(), static_cast<size_t>(frame.bytes)}, advance(item, frame.bytes).data());
    if (item.moved_bytes < item.bytes_to_move()) return;
    state.flushing.push_back(&item);
  }
  state.outbox.pop_front();
}

}  // namespace plait::comm
