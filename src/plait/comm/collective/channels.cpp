#include "plait/comm/collective/channels.h"

namespace plait::comm {

CollectiveChannels::CollectiveChannels(Group& group, Watchdog& watchdog, const CallContext& context)
    : group_(group), watchdog_(watchdog), context_(context), peers_(group.size()) {
  for (std::vector<SentMessage>& messages : sent_from_buffer_) messages.reserve(group.size());
  for (int peer = 0; peer < group.size(); ++peer) {
    if (group.is_local(peer)) continue;
    peers_[peer].incoming = group.make_transfer(peer, Traffic::collective, /*outgoing=*/false);
    for (auto& each : peers_[peer].outgoing) each = group.make_transfer(peer, Traffic::collective, /*outgoing=*/true);
  }
}

std::byte* CollectiveChannels::acquire_send_buffer() {
  send_buffer_ = (send_buffer_ + 1) % kSendBuffers;
  for (const auto [peer, number] : sent_from_buffer_[send_buffer_]) {
    if (group_.is_local(peer)) {
      await_read(peer, number);
    } else {
      watchdog_.await(context_, peer, *peers_[peer].outgoing[send_buffer_]);
    }
  }
  sent_from_buffer_[send_buffer_].clear();
  return group_.staging_buffer(send_buffer_);
}

void CollectiveChannels::send(int peer, std::span<std::byte> staged) {
  if (group_.is_local(peer)) return post(peer, group_.address_of(staged.data()));
  sent_from_buffer_[send_buffer_].push_back({peer});
  group_.start(peers_[peer].outgoing[send_buffer_], staged);
}

void CollectiveChannels::send_zero_copy(int peer, const Address& address) {
  post(peer, address);
  peers_[peer].last_zero_copy = peers_[peer].sent;
}

// Every message counts against a send buffer, even a zero-copy one, so a PeerQueue never has more unread messages than
// there are send buffers.
void CollectiveChannels::post(int peer, const Address& address) {
  const int64_t number = ++peers_[peer].sent;
  PeerQueue::MessageSlot& slot = group_.peer_queue(group_.rank(), peer).slots[number % kSendBuffers];
  slot.address = address;
  slot.number.store(number, std::memory_order_release);
  group_.control_block(peer).event.notify();
  sent_from_buffer_[send_buffer_].push_back({peer, number});
}

void CollectiveChannels::expect(int remote_peer, int64_t bytes) {
  group_.start(peers_[remote_peer].incoming,
               {group_.staging_buffer(kReceiveBuffer) + receive_buffer_used_, static_cast<size_t>(bytes)});
  receive_buffer_used_ += round_up(bytes, kCacheLine);
}

const std::byte* CollectiveChannels::receive(int peer) {
  PeerChannel& channel = peers_[peer];
  if (!group_.is_local(peer)) {
    watchdog_.await(context_, peer, *channel.incoming);
    return channel.incoming->bytes.data();
  }
  const int64_t number = ++channel.received;
  const PeerQueue::MessageSlot& slot = group_.peer_queue(peer, group_.rank()).slots[number % kSendBuffers];
  watchdog_.await(context_, peer, [&] { return slot.number.load(std::memory_order_acquire) == number; });
  return group_.resolve(peer, slot.address);
}

void CollectiveChannels::release(int peer) {
  if (!group_.is_local(peer)) return;
  group_.peer_queue(peer, group_.rank()).messages_read.store(peers_[peer].received, std::memory_order_release);
  group_.control_block(peer).event.notify();
}

void CollectiveChannels::await_read(int peer, int64_t number) {
  const std::atomic<int64_t>& read = group_.peer_queue(group_.rank(), peer).messages_read;
  watchdog_.await(context_, peer, [&] { return read.load(std::memory_order_acquire) >= number; });
}

void CollectiveChannels::flush() {
  for (const int peer : group_.locals()) {
    if (const int64_t number = std::exchange(peers_[peer].last_zero_copy, 0)) await_read(peer, number);
  }
  for (int buffer = 0; buffer < kSendBuffers; ++buffer) {
    for (const SentMessage sent : sent_from_buffer_[buffer]) {
      if (!group_.is_local(sent.peer)) watchdog_.await(context_, sent.peer, *peers_[sent.peer].outgoing[buffer]);
    }
  }
}

}  // namespace plait::comm
