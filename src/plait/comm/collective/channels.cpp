#include "plait/comm/collective/channels.h"

#include <system_error>

#include "plait/comm/collective/element_ops.h"

namespace plait::comm {
namespace {

/// From this size, one copy by the kernel is quicker than two through staging memory.
constexpr int64_t kMinKernelCopyBytes = 64 * kKiB;

}  // namespace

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

bool CollectiveChannels::try_send_ordinary(int peer, std::span<const std::byte> bytes) {
  if (std::ssize(bytes) < kMinKernelCopyBytes || !group_.is_local(peer) ||
      !group_.peer_queue(group_.rank(), peer).reads_ordinary.load(std::memory_order_relaxed) ||
      !ProcessMemory::is_own_readable()) {
    return false;
  }
  post(peer, {}, bytes.data());
  peers_[peer].last_zero_copy = peers_[peer].sent;
  return true;
}

// Every message counts against a send buffer, even a zero-copy one, so a PeerQueue never has more unread messages than
// there are send buffers.
void CollectiveChannels::post(int peer, const Address& address, const std::byte* ordinary) {
  const int64_t number = ++peers_[peer].sent;
  PeerQueue::MessageSlot& slot = group_.peer_queue(group_.rank(), peer).slots[number % kSendBuffers];
  slot.address = address;
  slot.ordinary = ordinary;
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
  channel.received_ordinary = slot.ordinary != nullptr;
  return channel.received_ordinary ? slot.ordinary : group_.resolve(peer, slot.address);
}

void CollectiveChannels::copy_received(int peer, std::span<std::byte> to, const std::byte* part) {
  PeerChannel& channel = peers_[peer];
  if (!channel.received_ordinary) {
    if (std::ssize(to) >= kMinKernelCopyBytes && group_.is_local(peer) &&
        !std::exchange(channel.has_tried_reading, true))
      group_.peer_queue(peer, group_.rank()).reads_ordinary = group_.control_block(peer).memory.is_readable();
    return copy(to, part);
  }
  const int error = group_.control_block(peer).memory.read(to, part);
  watchdog_.check(context_);  // A rank that has failed may have gone on to change that memory.
  if (error == 0) return;
  watchdog_.fail(context_, error == ESRCH
                               ? describe_death(peer)
                               : concat("rank ", group_.rank(), " cannot read the array of rank ", peer, ": ",
                                        std::generic_category().message(error), "; set PLAIT_COMM_KERNEL_COPY=0"));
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
