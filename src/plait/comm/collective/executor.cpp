#include "plait/comm/collective/executor.h"

#include <algorithm>

#include "plait/comm/collective/element_ops.h"

namespace plait::comm {

/// Where the current chunk of each slice is. In a message, each piece starts at a cache line.
class Executor::Pass {
 public:
  std::span<std::byte> bytes(BufferKind where, Slice slice) const {
    const Interval extent = layout.extent(where, slice.index, slices);
    const Interval piece = part_of({0, std::min(extent.size() - start, chunk)}, slice.part, first_share);
    if (extent.size() <= start || piece.empty()) return {};
    std::byte* base = where == BufferKind::scratch ? scratch + slice.index * scratch_stride
                                                   : buffer(where).data() + extent.begin + start;
    return {base + piece.begin, static_cast<size_t>(piece.size())};
  }

  int64_t size(const Message& message, BufferKind MessagePiece::* side) const {
    int64_t total = 0;
    for (const MessagePiece& piece : message.pieces) {
      const int64_t size = std::ssize(bytes(piece.*side, piece.slice));
      if (size > 0) total = round_up(total, kCacheLine) + size;
    }
    return total;
  }

  /// The address in a shared array at which a neighbour can read a send. Empty if the send must be staged.
  Address zero_copy_address(const Message& send) const {
    if (!send.allows_zero_copy(layout.in_place())) return {};
    const MessagePiece& piece = send.pieces.front();
    const Address& whole = piece.from == BufferKind::input ? shared_input : shared_output;
    const std::span<std::byte> sent = bytes(piece.from, piece.slice);
    return whole && std::ssize(sent) >= kMinZeroCopyBytes ? whole + (sent.data() - buffer(piece.from).data())
                                                          : Address{};
  }

  std::span<std::byte> buffer(BufferKind where) const {
    return where == BufferKind::input ? layout.input() : layout.output();
  }

  const CallLayout& layout;
  int slices;
  int64_t chunk;
  double first_share;
  std::byte* scratch;
  int64_t scratch_stride;
  Address shared_input;
  Address shared_output;
  int64_t copied_bytes;  // The longest slice, or 0 if the call reduces.
  int64_t start = 0;
};

void Executor::run(const Schedule& schedule, const CallLayout& layout, std::byte* scratch) {
  const AlgorithmSelector& selector = group_.selector();
  const int ranks = group_.size();
  Pass pass{.layout = layout,
            .slices = schedule.slices(),
            .chunk = selector.chunk_bytes(),
            .first_share = selector.local_first_share(),
            .scratch = scratch,
            .scratch_stride = selector.scratch_bytes(layout.signature().operation, layout.longest_slice(ranks)) / ranks,
            .shared_input = heap_.find(layout.input()),
            .shared_output = heap_.find(layout.output()),
            .copied_bytes = traits(layout.signature().operation).reduces ? 0 : layout.longest_slice(schedule.slices())};
  // Both ends skip empty messages, so a rank whose slices are all short can stop early.
  for (const int64_t end = layout.longest_slice(pass.slices); pass.start < end; pass.start += pass.chunk) {
    for (const ScheduleStep& step : schedule.steps()) {
      if (!group_.topology().one_host()) expect(pass, step.receives);
      if (!step.sends.empty()) send(pass, step.sends);
      for (const Message& message : step.receives) receive(pass, message);
    }
  }
  channels_.flush();
}

void Executor::expect(const Pass& pass, std::span<const Message> receives) {
  channels_.clear_receive_buffer();
  for (const Message& message : receives) {
    const int64_t size = pass.size(message, &MessagePiece::to);
    for (const int peer : message.peers) {
      if (size > 0 && !group_.is_local(peer)) channels_.expect(peer, size);
    }
  }
}

void Executor::send(const Pass& pass, std::span<const Message> sends) {
  std::byte* buffer = channels_.acquire_send_buffer();
  for (const Message& message : sends) {
    const std::span<std::byte> staged(buffer, pass.size(message, &MessagePiece::from));
    if (staged.empty()) continue;
    const Address shared = pass.zero_copy_address(message);
    if (!shared || !std::ranges::all_of(message.peers, [&](int peer) { return group_.is_local(peer); })) {
      for (const MessagePiece& piece : message.pieces) {
        const std::span<std::byte> bytes = pass.bytes(piece.from, piece.slice);
        copy({buffer, bytes.size()}, bytes.data(), pass.copied_bytes >= kMinNonTemporalStagingBytes);
        buffer += round_up(std::ssize(bytes), kCacheLine);
      }
      for (const int peer : message.peers) channels_.send(peer, staged);
    } else {
      for (const int peer : message.peers) channels_.send_zero_copy(peer, shared);
    }
  }
}

void Executor::receive(const Pass& pass, const Message& message) {
  if (pass.size(message, &MessagePiece::to) == 0) return;
  const int rank = group_.rank();
  sources_.clear();
  for (const int peer : message.peers) sources_.push_back(peer == rank ? nullptr : channels_.receive(peer));
  const size_t own = std::ranges::find(message.peers, rank) - message.peers.begin();
  int64_t stride = 0;
  for (const MessagePiece& piece : message.pieces) {
    const std::span<std::byte> to = pass.bytes(piece.to, piece.slice);
    if (to.empty()) continue;
    for (size_t i = 0; i < sources_.size(); ++i) {
      sources_[i] = i == own ? pass.bytes(piece.from, piece.slice).data() : sources_[i] + stride;
    }
    if (sources_.size() > 1) {
      combine(to, sources_, pass.layout.signature(), piece.completes ? group_.size() : 1);
    } else if (!piece.redundant) {
      copy(to, sources_.front(), pass.copied_bytes >= kMinNonTemporalOutputBytes);
    }
    stride = round_up(std::ssize(to), kCacheLine);
  }
  for (const int peer : message.peers) {
    if (peer != rank) channels_.release(peer);
  }
}

}  // namespace plait::comm
