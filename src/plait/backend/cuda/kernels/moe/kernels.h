#pragma once

#include "plait/backend/backend.h"

namespace plait::cuda {

void route_by_rules(const RouteArgs& args, const RouteRules& rules);
void clamped_swiglu(const ClampedSwigluArgs& args);

void moe_permute(const ops::MoePermute& call);
void moe_unpermute(const ops::MoeUnpermute& call);
void moe_unpermute_backward(const ops::MoeUnpermute& call, const ops::MoeUnpermuteGradients& gradients);
void expert_ends(const TensorView& sorted_ids, const TensorView& ends);
bool sinkhorn(const ops::Sinkhorn& call);
void sinkhorn_backward(const ops::Sinkhorn& call, const TensorView& dout, const TensorView& dcost);

bool grouped_product(const GroupedProduct& call);
void products(std::span<const Product> list);
void activation_backward(const ActivationBackwardArgs& args);
void sum_groups(const TensorView& x, std::span<const Interval> groups, const TensorView& out);

constexpr void provide_experts(Backend& table) {
  table.route = [](const RouteArgs& args) { route_by_rules(args, {}); };
  table.route_by_rules = route_by_rules;
  table.clamped_swiglu = clamped_swiglu;
  table.moe_permute = moe_permute;
  table.moe_unpermute = moe_unpermute;
  table.moe_unpermute_backward = moe_unpermute_backward;
  table.expert_ends = expert_ends;
  table.sinkhorn = sinkhorn;
  table.sinkhorn_backward = sinkhorn_backward;
  table.grouped_product = grouped_product;
  table.products = products;
  table.activation_backward = activation_backward;
  table.sum_groups = sum_groups;
}

}  // namespace plait::cuda
