#pragma once

// The tables' optimizers, for one float or a vector of them. docs/tables.md gives the formulas.

#include "plait/backend/host_and_device.h"
#include "plait/backend/table_operands.h"

namespace plait {

/// The new value of `w`, for any optimizer but the row-wise one. `moment(0)` and `moment(1)` are the two halves of its
/// state, which convert to `Value` and have `set`.
template <UpdateRule::Kind kKind, class Value, class Moment, class Root>
PLAIT_HOST_AND_DEVICE Value updated_weight(const UpdateRule& r, Value w, Value g, const Moment& moment, Root root) {
  if constexpr (kKind == UpdateRule::Kind::sgd) {
    return w - r.lr * (g + r.decay * w);
  } else if constexpr (kKind == UpdateRule::Kind::adagrad) {
    const Value s = Value(moment(0)) + g * g;
    moment(0).set(s);
    return w - r.lr * (g / (root(s) + r.eps));
  } else if constexpr (kKind == UpdateRule::Kind::adam) {
    Value m = moment(0);
    Value v = moment(1);
    moment(0).set(m += (g - m) * r.first_rate);
    moment(1).set(v += (g * g - v) * r.second_rate);
    return w - r.lr * (m / (root(v) + r.eps));
  } else {
    static_assert(kKind == UpdateRule::Kind::ftrl);
    const Value n = moment(0);
    const Value next_root = root(n + g * g);
    const Value z = Value(moment(1)) + (g + r.decay * w - (next_root - root(n)) / r.lr * w);
    moment(0).set(n + g * g);
    moment(1).set(z);
    const Value shrunk = z < 0.0F ? -r.l1 - z : r.l1 - z;
    return (z < 0.0F ? -z : z) <= r.l1 ? Value{} : shrunk / (next_root / r.lr + 2 * r.l2);
  }
}

}  // namespace plait
