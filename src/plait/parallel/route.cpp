#include "plait/parallel/route.h"

#include <atomic>
#include <numeric>

namespace plait::parallel {
namespace {

void sort_pairs(Route& route, const TensorView& expert_ids, const TensorView& mask, int64_t experts) {
  route.first_slots.resize(experts + 1);
  for (int64_t token = 0; token < expert_ids.shape[0]; ++token) {
    for (int64_t k = 0; k < expert_ids.width(); ++k) {
      const bool sent = !mask || *mask.address(token, mask.rank == 1 ? 0 : k) != std::byte{0};
      const auto expert = static_cast<int32_t>(sent ? index_of(expert_ids, token, k) : -1);
      route.experts.push_back(expert);
      route.slots.push_back(expert >= 0 ? route.first_slots[expert + 1]++ : -1);
    }
  }
  std::partial_sum(route.first_slots.begin(), route.first_slots.end(), route.first_slots.begin());
  for (size_t pair = 0; pair < route.slots.size(); ++pair) {
    if (route.experts[pair] >= 0) route.slots[pair] += route.first_slots[route.experts[pair]];
  }
}

}  // namespace

int64_t next_exchange_serial() {
  static std::atomic<int64_t> exchanges = 0;
  return ++exchanges;
}

std::shared_ptr<Route> start_route(const ops::Checker& check, const Dispatch& call, const ExchangeOptions& options,
                                   int64_t exchange, int64_t round) {
  const int64_t tokens = call.x.shape[0];
  check("x", call.x).given().of_type(options.dtype).of_shape({tokens, options.hidden}).contiguous();
  check.that(tokens <= options.max_tokens, "x must have at most max_tokens = ", options.max_tokens, " rows, got ",
             tokens);
  const TensorView expert_ids = check.list("expert_ids", call.expert_ids)
                                    .given()
                                    .of_shape({tokens, options.top_k})
                                    .within({-1, options.num_experts})
                                    .view();
  if (call.mask) {
    check("mask", call.mask)
        .of_type(DType::boolean)
        .of_shape(call.mask.rank == 1 ? ops::Shape{tokens} : ops::Shape{tokens, options.top_k});
  }
  auto route = std::make_shared<Route>(Route{.exchange = exchange, .round = round});
  sort_pairs(*route, expert_ids, check.on_host(call.mask), options.num_experts);
  return route;
}

Received received_by(const std::shared_ptr<Route>& route) {
  const int64_t rows = route->bounds.back();
  const int64_t experts = std::ssize(route->counts);
  const int64_t ranks = (std::ssize(route->bounds) - 1) / experts;
  route->origin.resize(3 * rows + 1);  // Never a null pointer.
  return {.origin = TensorView::contiguous(route->origin.data(), DType::int32, {rows, 3}),
          .ends = TensorView::contiguous(&route->bounds[1], DType::int32, {experts, ranks}),
          .counts = TensorView::contiguous(route->counts.data(), DType::int64, {experts}),
          .route = route};
}

void check_combine(const ops::Checker& check, const Route* route, const Combine& call, const ExchangeOptions& options,
                   int64_t exchange) {
  check.that(route != nullptr && route->exchange == exchange, "received must come from this exchange's dispatch");
  const int64_t tokens = std::ssize(route->experts) / options.top_k;
  check("expert_out", call.expert_out)
      .given()
      .of_type(options.dtype)
      .of_shape({route->bounds.back(), options.hidden})
      .contiguous();
  check("out", call.out).given();
  check.output("out", call.out, {tokens, options.hidden});
  check("weights", call.weights).floats().of_shape({tokens, options.top_k});
  check("shared", call.shared).floats().of_shape({tokens, options.hidden});
}

void compare_rounds(const Route& route, int rank, int peer, int64_t peers_round) {
  require<comm::CommError>(peers_round == route.round, "combine: the ranks disagree: rank ", rank,
                           " combines dispatch ", route.round, ", but rank ", peer, " dispatch ", peers_round);
}

}  // namespace plait::parallel
