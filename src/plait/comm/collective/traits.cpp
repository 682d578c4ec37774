#include "plait/comm/collective/traits.h"

#include <algorithm>

#include "plait/core/check.h"

namespace plait::comm {

Operation parse_operation(std::string_view name) {
  std::array<std::string_view, kTraits.size()> names;
  std::ranges::transform(kTraits, names.begin(), &Traits::name);
  return static_cast<Operation>(place_among(names, name, "the operation"));
}

ReduceOp parse_reduce_op(std::string_view name) {
  return static_cast<ReduceOp>(place_among(kReduceOpNames, name, "op"));
}

std::ostream& operator<<(std::ostream& out, const Signature& signature) {
  if (signature.purpose == Signature::Purpose::split) return out << "split";
  if (signature.purpose == Signature::Purpose::connect_gpus) return out << "its first operation on a GPU";
  const Traits& kind = traits(signature.operation);
  out << (signature.purpose == Signature::Purpose::plan ? "plan for " : "") << kind.name;
  if (signature.operation == Operation::barrier) return out;
  out << '(';
  if (signature.count == Signature::kUneven) {
    out << "counts given";
  } else {
    out << (kind.has_blocks ? "count per rank=" : "count=") << signature.count;
  }
  out << ", dtype=" << signature.dtype;
  if (kind.reduces) out << ", op=" << name_of(signature.op);
  if (kind.rooted()) out << ", root=" << signature.root;
  return out << (signature.purpose == Signature::Purpose::run_on_gpu ? ") on a GPU" : ")");
}

}  // namespace plait::comm
