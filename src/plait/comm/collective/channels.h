#pragma once

#include "plait/comm/collective/rounds.h"

namespace plait::comm {

/// Carries the messages of collectives' steps, in order for each peer. A neighbour is told where to read; a rank on
/// another host gets a transfer.
class CollectiveChannels {
 public:
  /// The caller keeps `context` up to date with the current round.
  CollectiveChannels(Group& group, Watchdog& watchdog, const CallContext& context);

  /// Starts a step's sends, at most one for each peer. Returns a staging buffer for them, once that buffer's previous
  /// readers have finished.
  std::byte* acquire_send_buffer();
  /// `staged` must lie in the buffer from `acquire_send_buffer`.
  void send(int peer, std::span<std::byte> staged);
  /// Lets a neighbour read from a shared array. The bytes must not change until the neighbour has read them.
  void send_zero_copy(int peer, const Address& address);

  /// Starts a step's receives, for which `expect` then makes room.
  void clear_receive_buffer() { receive_buffer_used_ = 0; }
  void expect(int remote_peer, int64_t bytes);
  /// Waits for a message, which is valid until it is released.
  const std::byte* receive(int peer);
  void release(int peer);

  /// Waits until zero-copy messages have been read and network transfers have ended. Neighbours may still be reading
  /// this rank's staging buffers.
  void flush();

 private:
  struct PeerChannel {
    int64_t sent = 0;
    int64_t received = 0;
    int64_t last_zero_copy = 0;
    std::array<std::shared_ptr<Transfer>, kSendBuffers> outgoing;
    std::shared_ptr<Transfer> incoming;
  };

  /// A message that must be read before its send buffer is used again.
  struct SentMessage {
    int peer;
    int64_t number;
  };

  void post(int peer, const Address& address);
  void await_read(int peer, int64_t number);

  Group& group_;
  Watchdog& watchdog_;
  const CallContext& context_;
  std::vector<PeerChannel> peers_;
  std::array<std::vector<SentMessage>, kSendBuffers> sent_from_buffer_;
  int send_buffer_ = 0;
  int64_t receive_buffer_used_ = 0;
};

}  // namespace plait::comm
