#pragma once

#include "plait/backend/backend.h"
#include "plait/tables/index/keys.h"
#include "plait/tables/options.h"
#include "plait/tables/sharding/rank_group.h"

namespace plait::tables {

/// Sends a rank's data for its distinct ids to the ranks that hold those ids: each id's owner, or for a replicated
/// table, all ranks. Data arrives in the order of the ranks that sent it.
class Router {
 public:
  Router(RankGroup ranks, Sharding sharding) : ranks_(ranks), replicated_(sharding == Sharding::replicated) {}

  /// Returns how many ids go to each rank.
  std::vector<int64_t> plan(std::span<const Key> distinct, KeyCodec codec);
  /// `counts` are all ranks' plans. Returns the ids that arrive, with repeats.
  std::span<const int64_t> send_ids(std::vector<int64_t> counts);

  /// `values` has an element for each distinct id, in their own order.
  void send(std::span<const int64_t> values, std::vector<int64_t>& arrived) const;
  RowMatrix<const float> send_rows(const HostBackend& backend, RowMatrix<const float> rows, int64_t dim);

  /// Room for a row for each id that arrived.
  RowMatrix<float> replies(int64_t dim);
  /// Sends the `replies` back. The reply for distinct id k is row `places()[k]`.
  RowMatrix<const float> reply_rows(int64_t dim);
  /// Given the slot of each id that arrived, returns whether each of this rank's distinct ids has a row.
  std::vector<uint8_t> reply_found(std::span<const uint32_t> slots) const;
  std::span<const uint32_t> places() const { return places_; }
  /// The distinct ids in the order that they are sent.
  std::span<const uint32_t> order() const { return order_; }

  enum class Direction : uint8_t { out, back };
  /// Exchanges a row for each id sent or arrived, on the stream of the enclosing `run`, and waits for that.
  void exchange_on_device(Direction direction, RowMatrix<const float> from, RowMatrix<float> to) const;

  /// Where this rank's own ids are among those that arrived.
  Interval own_arrivals() const;

 private:
  template <class T>
  comm::Call exchange_call(Direction direction, const T* from, T* to, int64_t width) const;
  template <class T>
  void exchange(Direction direction, const T* from, T* to, int64_t width = 1) const {
    ranks_.comm()->run(exchange_call(direction, from, to, width));
  }
  int64_t count(int from, int to) const { return counts_[from * ranks_.size() + to]; }

  RankGroup ranks_;
  bool replicated_;
  std::vector<int64_t> counts_;
  std::vector<uint32_t> order_;   // The distinct ids, by owner.
  std::vector<uint32_t> places_;  // The inverse of `order_`.
  std::vector<int64_t> ids_sent_;
  std::vector<int64_t> ids_arrived_;
  Buffer rows_sent_;
  Buffer rows_arrived_;
};

}  // namespace plait::tables
