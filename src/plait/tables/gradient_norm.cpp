#include <cmath>
#include <numeric>

#include "plait/tables/table_impl.h"

namespace plait::tables {
namespace {

/// The sum of all ranks' terms, none of which is negative. A table's keys are in a random order, so the terms are added
/// in fixed point, where the order changes no bit.
double sum_in_any_order(std::span<const double> terms, const RankGroup& ranks) {
  constexpr int kFractionBits = 80;  // Of 128, which leaves room for 2⁴⁷ terms.
  const double own_largest = terms.empty() ? 0 : std::ranges::max(terms);
  const double largest = std::ranges::max(ranks.gather(std::vector{own_largest}));
  if (largest == 0) return 0;
  const double unit = std::ldexp(1, std::ilogb(largest) - kFractionBits);
  __uint128_t own = 0;
  for (const double term : terms) own += static_cast<__uint128_t>(term / unit);
  const std::vector<__uint128_t> sums = ranks.gather(std::vector{own});
  return static_cast<double>(std::reduce(sums.begin(), sums.end())) * unit;
}

}  // namespace

double TableImpl::squared_gradient_norm() {
  std::vector<double> squares;
  agree("gradient norm",
        [&](CallReport&) { squares = device_ ? device_->squared_gradient_norms() : shard_->squared_gradient_norms(); });
  return sum_in_any_order(squares, is_row_sharded() ? ranks : RankGroup(nullptr));
}

}  // namespace plait::tables
