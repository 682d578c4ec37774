#pragma once

#include "plait/backend/backend.h"

namespace plait::cuda {

void route(const RouteArgs& args);
void moe_permute(const ops::MoePermute& call);
void moe_unpermute(const ops::MoeUnpermute& call);
void products(std::span<const Product> list);

constexpr void provide_experts(Backend& table) {
  table.route = route;
  table.moe_permute = moe_permute;
  table.moe_unpermute = moe_unpermute;
  table.products = products;
}

}  // namespace plait::cuda
