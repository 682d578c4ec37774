#pragma once

#include "plait/comm/group.h"

namespace plait::comm {

/// The header of one packet between a send and its receive. The packet's bytes follow it in memory.
struct alignas(kCacheLine) Frame {
  enum class Kind : uint8_t { offer, accept, data };

  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }

  Kind kind;
  /// The sender's number for the message.
  int64_t message;
  int64_t bytes;
  // Set only in an offer.
  int64_t tag;
  int64_t count;
  DType dtype;
  bool on_gpu;
};

/// Carries frames to and from one peer, in order. Nothing here waits.
class Pipe {
 public:
  static std::unique_ptr<Pipe> open(const Group& group, int peer);

  Pipe() = default;
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  virtual ~Pipe() = default;

  /// The most bytes that follow a frame.
  virtual int64_t capacity() const = 0;
  /// The frame to fill before `write`, or null if there is no room.
  virtual Frame* writable() = 0;
  virtual void write() = 0;
  /// Whether all that was written will arrive without this rank's help.
  virtual bool flushed() const = 0;

  /// The frame to read before `consume`, or null if none has come.
  virtual Frame* readable() = 0;
  virtual void consume() = 0;

  virtual bool broken() const = 0;
};

}  // namespace plait::comm
