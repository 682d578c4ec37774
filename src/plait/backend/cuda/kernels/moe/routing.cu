// Sending tokens to experts and back.

#include <cmath>

#include "plait/backend/cuda/kernels/kernels.h"
#include "plait/backend/cuda/kernels/moe/kernels.h"
#include "plait/backend/cuda/kernels/sampling/ranking.h"
#include "plait/backend/cuda/kernels/views.h"

namespace plait::cuda {
namespace {

/// A block for each token.
struct RouteKernel {
  static constexpr int kThreads = 64;

  PLAIT_DEVICE void operator()() const {
    const int64_t token = block_index();
    const float* scores = &logits(token).as<float>();
    Ranked best;
    float peak = 0;
    float mass = 0;
    for (int64_t k = 0; k < chosen; ++k) {
      best = next_best<kThreads>(experts, best, [&](int64_t e) { return Ranked::of(scores[e], e); });
      if (k == 0) peak = best.score();
      const float weight = expf(best.score() - peak);
      mass += weight;
      if (k % kThreads != thread_index()) continue;
      const bool is_kept = kept.begin <= best.item() && best.item() < kept.end;
      expert_ids(token, k).set_index(is_kept ? best.item() - kept.begin : -1);
      weights(token, k).set(weight);
    }
    if (!renormalise)
      mass = ThreadBlock<kThreads>::sum<float>(experts, [&](int64_t e) { return expf(scores[e] - peak); });
    for (int64_t k = thread_index(); k < chosen; k += kThreads) weights(token, k).set(weights(token, k) / mass);
  }

  View logits;
  View expert_ids;
  View weights;
  int64_t experts;
  int64_t chosen;
  Interval kept;
  bool renormalise;
};

/// A counting sort. Each expert has a block, which scans all pairs (token, k) for those of that expert. One more block
/// handles the unrouted pairs, and the rows that are left over.
struct AssignRowsKernel {
  static constexpr int kThreads = 256;

  PLAIT_DEVICE void operator()() const {
    using Threads = ThreadBlock<kThreads>;
    const int64_t expert = block_index();
    const bool unrouted = expert == experts;
    const auto id_of = [&](int64_t pair) { return expert_ids(pair / top_k, pair % top_k).index(); };
    const auto is_earlier = [&](int64_t pair) { return int{0 <= id_of(pair) && id_of(pair) < expert}; };
    const int64_t first = capacity >= 0 ? expert * capacity : Threads::sum<int64_t>(pairs, is_earlier);
    const int64_t room = unrouted ? 0 : capacity >= 0 ? capacity : std::max<int64_t>(rows - first, 0);
    const int64_t found = Threads::scan(
        pairs, [&](int64_t pair) { return int64_t{id_of(pair) == (unrouted ? -1 : expert)}; },
        [&](int64_t pair, int64_t is_own, int64_t before) {
          if (is_own == 0) return;
          row_of(pair / top_k, pair % top_k).set_index(before < room ? first + before : -1);
          if (before < room) token_of[first + before] = pair / top_k;
        });
    const int64_t kept = std::min(found, room);
    const int64_t end = unrouted ? rows : first + std::max<int64_t>(capacity, 0);
    for (int64_t spare = first + kept + thread_index(); spare < end; spare += kThreads) token_of[spare] = -1;
    if (unrouted || thread_index() > 0) return;
    counts(expert).set_index(kept);
    if (offered) offered(expert).set_index(found);
  }

  View expert_ids;
  View row_of;
  View counts;
  View offered;
  int64_t* token_of;  // By row.
  int64_t experts;
  int64_t pairs;
  int64_t top_k;
  int64_t rows;
  int64_t capacity;  // -1 for none.
};

}  // namespace

void route(const RouteArgs& args) {
  const int64_t experts = args.logits.width();
  launch(args.logits.shape[0], RouteKernel{args.logits, args.expert_ids, args.weights, experts, args.expert_ids.width(),
                                           args.kept.value_or(Interval{0, experts}), args.renormalise});
}

void moe_permute(const ops::MoePermute& call) {
  const int64_t experts = call.counts.shape[0];
  const int64_t capacity = call.rows.rank == 3 ? call.rows.shape[1] : -1;
  const int64_t count = capacity >= 0 ? experts * capacity : call.rows.shape[0];
  auto* token_of = scratch<int64_t>(ScratchArea::first, count);
  launch(experts + 1, AssignRowsKernel{call.expert_ids, call.row_of, call.counts, call.offered, token_of, experts,
                                       call.expert_ids.size(), call.expert_ids.width(), count, capacity});
  const View x(call.x);
  const FlatView rows(call.rows);
  for_elements(call.rows, [=] PLAIT_LAMBDA(int64_t row, int64_t i) {
    rows(row, i).set(token_of[row] < 0 ? 0.0F : x(token_of[row], i));
  });
}

void moe_unpermute(const ops::MoeUnpermute& call) {
  const View rows(call.rows);
  const View row_of(call.row_of);
  const View weights(call.weights);
  const View bias(call.bias);
  const View expert_ids(call.expert_ids);
  const View skip1(call.skip1);
  const View skip2(call.skip2);
  const View out(call.out);
  const int64_t top_k = call.row_of.width();
  for_elements(call.out, [=] PLAIT_LAMBDA(int64_t token, int64_t i) {
    float sum = (skip1 ? skip1(token, i) : 0.0F) + (skip2 ? skip2(token, i) : 0.0F);
    for (int64_t k = 0; k < top_k; ++k) {
      const int64_t row = row_of(token, k).index();
      const int64_t expert = bias ? expert_ids(token, k).index() : -1;
      const float weight = weights ? weights(token, k) : 1.0F;
      if (row >= 0) sum += weight * rows(row, i);
      if (expert >= 0) sum += weight * bias(expert, i);
    }
    out(token, i).set(sum);
  });
}

}  // namespace plait::cuda
