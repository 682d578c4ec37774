#pragma once

#include <deque>
#include <map>

#include "plait/comm/comm.h"
#include "plait/comm/p2p/pipe.h"
#include "plait/comm/watchdog.h"

namespace plait::comm {

/// Sends and receives that were started together.
struct P2pBatch {
  struct Item {
    P2pBatch* batch;
    bool sending;
    Output elements;  // A send never writes to these.
    int peer;         // For a receive from any rank, set once it is matched.
    int64_t tag;
    bool on_gpu = false;  // It is then only matched, and its GPU moves the bytes.
    int64_t message = 0;
    bool accepted = false;
    int64_t moved_bytes = 0;
    bool done = false;

    int64_t bytes_to_move() const { return on_gpu ? 0 : elements.bytes(); }
  };

  std::string_view name() const {
    return items.size() != 1 ? "batch_send_recv" : items.front().sending ? "send" : "recv";
  }

  /// The first item that is not done, if any.
  const Item* next() {
    while (finished < items.size() && items[finished].done) ++finished;
    return finished < items.size() ? &items[finished] : nullptr;
  }

  std::vector<Item> items;
  size_t finished = 0;
  /// Rises whenever an item makes progress.
  int64_t moves = 0;
};

/// Pairs sends with receives, and moves their bytes. A send is offered, accepted once a receive matches it, and only
/// then sent, so no message waits behind another and none needs a buffer. The matcher is for one thread at a time, and
/// never waits.
class Matcher {
 public:
  Matcher(const Group& group, Watchdog& watchdog) : group_(group), watchdog_(watchdog) {}

  /// The batch must live until it is done, or until the last `progress`.
  void add(const CallContext& context, P2pBatch& batch);
  void progress(const CallContext& context);

 private:
  using Item = P2pBatch::Item;

  struct PeerState {
    std::unique_ptr<Pipe> pipe;
    std::deque<Item*> outbox;     // Items that have a frame to write.
    std::vector<Item*> flushing;  // Sends that have written their last frame.
    // Both maps are keyed by the message's number.
    std::map<int64_t, Item*> offered;
    std::map<int64_t, Item*> arriving;
    std::multimap<int64_t, Frame> offers;  // Unmatched offers, by tag.
    int64_t unmatched_receives = 0;

    bool expects_frames() const { return !offered.empty() || !arriving.empty() || unmatched_receives > 0; }
  };

  PeerState& state_of(int peer);
  int64_t& unmatched_receives(int peer) {
    return peer == kAnyRank ? unmatched_from_any_ : state_of(peer).unmatched_receives;
  }
  void add_receive(const CallContext& context, Item& item);
  void match(const CallContext& context, Item& item, int peer, const Frame& offer);
  void read(const CallContext& context, int peer, PeerState& state, Frame& frame);
  static void write(PeerState& state, Frame& frame);

  const Group& group_;
  Watchdog& watchdog_;
  std::map<int, PeerState> peers_;
  std::multimap<int64_t, Item*> receives_;  // Unmatched receives, by tag.
  int64_t unmatched_from_any_ = 0;
  int64_t messages_ = 0;
};

}  // namespace plait::comm
