#include "plait/tables/sharding/router.h"

#include <numeric>

#include "plait/comm/communicator_control.h"
#include "plait/tables/runs.h"
#include "plait/tables/tiers/memory_tier.h"

namespace plait::tables {

std::vector<int64_t> Router::plan(std::span<const Key> distinct, KeyCodec codec) {
  const int ranks = ranks_.size();
  const auto partition_of = [&](int64_t id) { return replicated_ ? 0 : owner_of(id, ranks); };
  std::vector<int64_t> counts(ranks);
  for (const Key key : distinct) ++counts[partition_of(codec.id(key))];
  std::vector<int64_t> next(ranks);
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
  order_.resize(distinct.size());
  places_.resize(distinct.size());
  ids_sent_.resize(distinct.size());
  for (uint32_t k = 0; k < distinct.size(); ++k) {
    const int64_t id = codec.id(distinct[k]);
    const uint32_t place = places_[k] = next[partition_of(id)]++;
    order_[place] = k;
    ids_sent_[place] = id;
  }
  if (replicated_) std::ranges::fill(counts, std::ssize(distinct));
  return counts;
}

template <class T>
comm::Call Router::exchange_call(Direction direction, const T* from, T* to, int64_t width) const {
  const int rank = ranks_.rank();
  comm::Call call{.operation = replicated_ ? comm::Operation::all_gather : comm::Operation::all_to_all,
                  .out = {to, 0, comm::dtype_of<T>()},
                  .in = {from, 0, comm::dtype_of<T>()}};
  for (int peer = 0; peer < ranks_.size(); ++peer) {
    call.out.count += call.out_blocks.counts.emplace_back(
        width * (direction == Direction::out ? count(peer, rank) : count(rank, peer)));
    if (!replicated_)
      call.in.count += call.in_blocks.counts.emplace_back(
          width * (direction == Direction::out ? count(rank, peer) : count(peer, rank)));
  }
  if (replicated_) call.in.count = width * count(rank, rank);
  return call;
}

void Router::exchange_on_device(Direction direction, RowMatrix<const float> from, RowMatrix<float> to) const {
  comm::CommunicatorControl(*ranks_.comm()).enqueue(exchange_call(direction, from.data, to.data, from.stride)).wait();
}

Interval Router::own_arrivals() const {
  int64_t begin = 0;
  for (int peer = 0; peer < ranks_.rank(); ++peer) begin += count(peer, ranks_.rank());
  return {begin, begin + count(ranks_.rank(), ranks_.rank())};
}

std::span<const int64_t> Router::send_ids(std::vector<int64_t> counts) {
  counts_ = std::move(counts);
  int64_t arriving = 0;
  for (int peer = 0; peer < ranks_.size(); ++peer) arriving += count(peer, ranks_.rank());
  ids_arrived_.resize(arriving);
  exchange(Direction::out, ids_sent_.data(), ids_arrived_.data());
  return ids_arrived_;
}

void Router::send(std::span<const int64_t> values, std::vector<int64_t>& arrived) const {
  std::vector<int64_t> sent(order_.size());
  std::ranges::transform(order_, sent.begin(), [&](uint32_t k) { return values[k]; });
  arrived.resize(ids_arrived_.size());
  exchange(Direction::out, sent.data(), arrived.data());
}

RowMatrix<const float> Router::send_rows(const HostBackend& backend, RowMatrix<const float> rows, int64_t dim) {
  const RowMatrix<float> sent{ensure_capacity<float>(rows_sent_, std::ssize(order_) * dim), dim};
  for_runs(std::ssize(order_), rows_per_run(dim),
           [&](Interval run) { backend.copy_rows({rows, dim, slice(order_, run), sent.from(run.begin)}); });
  const RowMatrix<float> arrived = replies(dim);
  exchange(Direction::out, sent.data, arrived.data, dim);
  return arrived;
}

RowMatrix<float> Router::replies(int64_t dim) {
  return {ensure_capacity<float>(rows_arrived_, std::ssize(ids_arrived_) * dim), dim};
}

RowMatrix<const float> Router::reply_rows(int64_t dim) {
  auto* rows = ensure_capacity<float>(rows_sent_, std::ssize(order_) * dim);
  exchange(Direction::back, replies(dim).data, rows, dim);
  return {rows, dim};
}

std::vector<uint8_t> Router::reply_found(std::span<const uint32_t> slots) const {
  std::vector<uint8_t> found(slots.size());
  std::ranges::transform(slots, found.begin(), MemoryTier::holds_row);
  std::vector<uint8_t> replied(order_.size());
  exchange(Direction::back, found.data(), replied.data());
  found.resize(replied.size());
  std::ranges::transform(places_, found.begin(), [&](uint32_t place) { return replied[place]; });
  return found;
}

}  // namespace plait::tables
