#include "plait/tables/formulas.h"

#include <algorithm>
#include <cmath>

#include "plait/core/checksum.h"
#include "plait/tables/index/keys.h"

namespace plait::tables {
namespace {

float to_f32(double value) { return static_cast<float>(value); }

UpdateRule rule_of(const SGD& x, int64_t) {
  return {.kind = UpdateRule::Kind::sgd, .lr = to_f32(x.lr), .decay = to_f32(x.weight_decay)};
}
UpdateRule rule_of(const Adagrad& x, int64_t) {
  return {.kind = UpdateRule::Kind::adagrad, .lr = to_f32(x.lr), .eps = to_f32(x.eps)};
}

UpdateRule rule_of(const RowwiseAdagrad& x, int64_t) {
  return {.kind = UpdateRule::Kind::rowwise_adagrad,
          .lr = to_f32(x.lr),
          .eps = to_f32(x.eps),
          .decay = to_f32(x.decoupled ? 0 : x.weight_decay),
          .retention = to_f32(x.decoupled ? 1 - x.lr * x.weight_decay : 1)};
}

UpdateRule rule_of(const Adam& x, int64_t count) {
  return {.kind = UpdateRule::Kind::adam,
          .lr = to_f32(x.lr * std::sqrt(1 - std::pow(x.beta2, count)) / (1 - std::pow(x.beta1, count))),
          .eps = to_f32(x.eps),
          .first_rate = to_f32(1 - x.beta1),
          .second_rate = to_f32(1 - x.beta2)};
}

UpdateRule rule_of(const FTRL& x, int64_t) {
  return {.kind = UpdateRule::Kind::ftrl,
          .lr = to_f32(x.lr),
          .decay = to_f32(2 * x.shrink),
          .l1 = to_f32(x.l1),
          .l2 = to_f32(x.l2)};
}

DrawRowsArgs draws_of(const Constant& x) { return {.center = to_f32(x.value)}; }
DrawRowsArgs draws_of(const Uniform& x) {
  return {.center = to_f32((x.low + x.high) / 2), .spread = to_f32((x.high - x.low) / 2)};
}
DrawRowsArgs draws_of(const Normal& x) {
  return {.law = DrawRowsArgs::Law::normal, .center = to_f32(x.mean), .spread = to_f32(x.std)};
}
DrawRowsArgs draws_of(const TruncatedNormal& x) {
  return {.law = DrawRowsArgs::Law::truncated_normal, .center = to_f32(x.mean), .spread = to_f32(x.std)};
}

float first_sum_of_squares(const auto& optimizer) {
  if constexpr (requires { optimizer.initial_accumulator_value; }) return to_f32(optimizer.initial_accumulator_value);
  return 0;
}

}  // namespace

int64_t state_width(const Options& options) {
  if (std::holds_alternative<SGD>(options.optimizer)) return 0;
  if (std::holds_alternative<RowwiseAdagrad>(options.optimizer)) return 1;
  return std::holds_alternative<Adagrad>(options.optimizer) ? options.dim : 2 * options.dim;
}

UpdateRule update_rule(const Optimizer& optimizer, int64_t count) {
  return std::visit([&](const auto& chosen) { return rule_of(chosen, count); }, optimizer);
}

std::vector<float> first_state(const Options& options) {
  std::vector<float> state(state_width(options));
  std::fill_n(state.begin(), std::min(std::ssize(state), options.dim),
              std::visit([](const auto& chosen) { return first_sum_of_squares(chosen); }, options.optimizer));
  return state;
}

void initialize_rows(const HostBackend& backend, const Options& options, std::span<const int64_t> ids,
                     std::span<const uint32_t> slots, RowMatrix<float> values, RowMatrix<float> state) {
  const uint64_t table_seed = mix(mix(options.seed) + Checksum::of(options.name));
  std::vector<uint64_t> seeds(ids.size());
  std::ranges::transform(ids, seeds.begin(), [&](int64_t id) { return mix(mix(id) + table_seed); });
  DrawRowsArgs draws = std::visit([](const auto& chosen) { return draws_of(chosen); }, options.initializer);
  draws.values = values;
  draws.width = options.dim;
  draws.slots = slots;
  draws.seeds = seeds.data();
  backend.draw_rows(draws);

  const std::vector<float> first = first_state(options);
  for (const uint32_t slot : slots) std::ranges::copy(first, state[slot]);
}

}  // namespace plait::tables
