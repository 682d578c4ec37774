#include "plait/comm/gpu/transfers.h"

namespace plait::comm {

std::vector<DeviceTransfer> transfers_for(const CallLayout& layout, int rank, int ranks) {
  using Kind = DeviceTransfer::Kind;
  using Bytes = std::span<std::byte>;
  const Signature& call = layout.signature();
  const Bytes in = layout.input();
  const Bytes out = layout.output();
  const auto block = [&](BufferKind where, int index) {
    const Interval bytes = layout.extent(where, index, ranks);
    return (where == BufferKind::input ? in : out).subspan(bytes.begin, bytes.size());
  };

  std::vector<DeviceTransfer> transfers;
  const DType dtype = traits(call.operation).reduces ? call.dtype : DType::uint8;
  const auto add = [&](Kind kind, const void* from, void* to, size_t bytes, int peer = 0) {
    const int64_t count = static_cast<int64_t>(bytes) / (bit_width(dtype) / 8);
    if (count > 0) transfers.push_back({kind, from, to, count, peer, dtype, call.op});
  };
  const auto send = [&](Bytes from, int peer) { add(Kind::send, from.data(), nullptr, from.size(), peer); };
  const auto receive = [&](Bytes to, int peer) { add(Kind::receive, nullptr, to.data(), to.size(), peer); };
  const bool is_even = call.count != Signature::kUneven;
  // In place, the root's own block is where it should be already.
  const auto moves = [&](int peer) { return peer != call.root || !layout.in_place(); };

  switch (call.operation) {
    case Operation::barrier: break;
    case Operation::broadcast: add(Kind::broadcast, out.data(), out.data(), out.size(), call.root); break;
    case Operation::all_reduce: add(Kind::all_reduce, in.data(), out.data(), in.size()); break;
    case Operation::reduce: add(Kind::reduce, in.data(), out.data(), in.size(), call.root); break;
    case Operation::all_gather:
      if (is_even) add(Kind::all_gather, in.data(), out.data(), in.size());
      for (int root = 0; !is_even && root < ranks; ++root) {
        const Bytes to = block(BufferKind::output, root);
        add(Kind::broadcast, root == rank ? in.data() : to.data(), to.data(), to.size(), root);
      }
      break;
    case Operation::reduce_scatter:
      if (is_even) add(Kind::reduce_scatter, in.data(), out.data(), out.size());
      for (int root = 0; !is_even && root < ranks; ++root) {
        const Bytes from = block(BufferKind::input, root);
        add(Kind::reduce, from.data(), root == rank ? out.data() : nullptr, from.size(), root);
      }
      break;
    case Operation::gather:
      if (moves(rank)) send(in, call.root);
      for (int peer = 0; rank == call.root && peer < ranks; ++peer) {
        if (moves(peer)) receive(block(BufferKind::output, peer), peer);
      }
      break;
    case Operation::scatter:
      if (moves(rank)) receive(out, call.root);
      for (int peer = 0; rank == call.root && peer < ranks; ++peer) {
        if (moves(peer)) send(block(BufferKind::input, peer), peer);
      }
      break;
    case Operation::all_to_all:
      for (int peer = 0; peer < ranks; ++peer) {
        send(block(BufferKind::input, peer), peer);
        receive(block(BufferKind::output, peer), peer);
      }
      break;
  }
  return transfers;
}

}  // namespace plait::comm
