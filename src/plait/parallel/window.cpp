#include "plait/parallel/window.h"

namespace plait::parallel {

Windows::Windows(comm::Communicator& comm, const ExchangeOptions& options, int64_t record_bytes)
    : group_(*comm::Session::of(comm).group),
      entry_size_(1 + options.top_k),
      record_stride_(round_up(record_bytes, kCacheLine)),
      entries_bytes_(round_up(options.max_tokens * entry_size_ * 4, sizeof(Flag))),
      inbox_bytes_(round_up(sizeof(Flag) + entries_bytes_ + options.max_tokens * record_stride_, sizeof(Flag))),
      half_bytes_(
          comm.size() * (inbox_bytes_ + sizeof(Flag)) +
          round_up(options.max_tokens * options.top_k * options.hidden * bit_width(options.dtype) / 8, sizeof(Flag))) {
  comm::Heap& heap = comm::Heap::of_this_process();
  auto* own = static_cast<std::byte*>(memory_.emplace_back(heap.allocate(2 * half_bytes_)).get());
  const std::vector<comm::Place> places = comm::gather_values(comm, heap.find({own, 1}).place);
  for (int rank = 0; rank < comm.size(); ++rank) {
    const auto keep = [&](const auto& memory) {
      starts_.push_back(memory->data());
      memory_.push_back(memory);
    };
    if (rank == comm.rank()) {
      starts_.push_back(own);
    } else if (is_local(rank)) {
      keep(group_.map(rank, places[rank]));
    } else {
      keep(std::make_shared<Buffer>(allocate_host(inbox_bytes_ + sizeof(Flag))));
      starts_.back() += -reinterpret_cast<uintptr_t>(starts_.back()) % alignof(Flag);
    }
  }
}

Inbox Windows::inbox(int owner, int source, int64_t round) const {
  std::byte* start = is_local(owner) ? half(owner, round) + source * inbox_bytes_ : starts_[owner];
  return {*reinterpret_cast<Flag*>(start), reinterpret_cast<int32_t*>(start + sizeof(Flag)),
          start + sizeof(Flag) + entries_bytes_, entry_size_, record_stride_};
}

Flag& Windows::combine_flag(int owner, int source, int64_t round) const {
  return reinterpret_cast<Flag*>(half(owner, round) + group_.size() * inbox_bytes_)[source];
}

std::byte* Windows::results(int owner, int64_t round) const {
  return half(owner, round) + group_.size() * (inbox_bytes_ + sizeof(Flag));
}

void Windows::raise(Flag& flag, int owner, int64_t round) const {
  flag.round.store(round, std::memory_order_release);
  group_.desk(owner).bell.ring();
}

}  // namespace plait::parallel
