#include "plait/ops/grouped.h"

namespace plait::ops {

Grouping::Grouping(const Checker& check, Split split, const Groups& groups, const TensorView& x)
    : check_(check), split_(split), groups_(groups), rows_(x.shape[0]), grouped_(x.shape[split == Split::k ? 1 : 0]) {
  check("x", x).given().of_rank(2, "[M, K]");
  check.that(split != Split::none || (!groups.counts && !groups.ends), "split none takes neither counts nor ends");
  if (split == Split::none) parts_ = {Interval{0, rows_}};
  const TensorView& list = groups.counts ? groups.counts : groups.ends;
  if (groups.trusted && !in_host_memory(list) && !(groups.counts && groups.ends)) {
    count_ = check(groups.counts ? "counts" : "ends", list).of_rank(1, "[G]").indices().view().size();
  } else {
    count_ = std::ssize(parts());
  }
}

const std::vector<Interval>& Grouping::parts() const {
  if (!parts_) parts_ = check_.groups(groups_, grouped_);
  return *parts_;
}

TensorView Grouping::of_x(const TensorView& x, int64_t group) const {
  return x.slice(split_ == Split::k ? 1 : 0, parts()[group].begin, parts()[group].size());
}

TensorView Grouping::of_w(const TensorView& w, int64_t group) const {
  if (split_ == Split::k) return w.slice(0, parts()[group].begin, parts()[group].size());
  return split_ == Split::m ? w[group] : w;
}

TensorView Grouping::of_out(const TensorView& out, int64_t group) const {
  return split_ == Split::k ? out[group] : of_x(out, group);
}

TensorView Grouping::of_bias(const TensorView& bias, int64_t group) const {
  return (split_ == Split::none ? bias : bias[group]).with_axis(0);
}

void Grouping::clear_rest(const Backend& backend, const TensorView& tensor, int axis) const {
  if (tensor) backend.fill(tensor.slice(axis, end(), tensor.shape[axis] - end()), 0);
}

GroupedLayer::GroupedLayer(const Checker& check, const Grouping& grouping, Names names, const Quantized& w,
                           const TensorView& bias, int64_t inputs)
    : check_(check), grouping_(grouping), names_(names), w_(w), bias_(bias) {
  const TensorView& values = w.values;
  const int64_t groups = grouping.count();
  const bool stacked = grouping.split() == Split::m;
  check(names.w, values).given().of_shape(stacked ? Shape{groups, inputs, outputs()} : Shape{inputs, outputs()});
  check.quantized(names.w, w);
  check(names.bias, bias).of_shape(grouping.bias_shape(outputs()));

  const auto rows_of = [&](const TensorView& part) {
    return part.rank == values.rank && grouping.split() != Split::k ? part.shape[part.rank - 2] : 1;
  };
  const int64_t blocks = std::max(rows_of(w.scale), rows_of(w.offset));
  check.that(blocks > 0 ? inputs % blocks == 0 : inputs == 0, "the rows of ", names.w, "'s scale must divide its ",
             inputs, ", got ", blocks);
  if (blocks > 1) block_ = std::max<int64_t>(inputs / blocks, 1);
  const auto spread = [&](const TensorView& part, std::string_view name) {
    const Argument argument = check(names.w, part, name);
    if (rows_of(part) != 1 || (stacked && part.rank == 3))
      return argument.broadcast({groups, inputs / block_, outputs()});
    return argument.broadcast({groups, outputs()}).with_axis(1, inputs / block_);
  };
  w_.scale = spread(w.scale, "'s scale");
  w_.offset = spread(w.offset, "'s offset");
}

bool GroupedLayer::check_input(const Quantized& x) const {
  const DType dtype = x.values.dtype;
  if (is_float(dtype) && is_float(w_.values.dtype)) check_(names_.w, w_.values).of_type(dtype);
  const bool exact = dtype == DType::int8 && w_.values.dtype == DType::int8 && !x.offset && !w_.offset &&
                     x.scale.strides[1] == 0 && w_.scale.strides[1] == 0;
  if (!exact || bias_.dtype != DType::int32) check_(names_.bias, bias_).floats();
  return exact;
}

void GroupedLayer::check_gradients(std::string_view dw_name, const TensorView& dw, std::string_view dbias_name,
                                   const TensorView& dbias) const {
  check_(names_.w, w_.values).floats();
  check_.output(dw_name, dw, w_.values);
  check_.output(dbias_name, dbias, grouping_.bias_shape(outputs()));
}

StaticQuant GroupedLayer::broadcast(const StaticQuant& quant, int64_t outputs) const {
  return {check_("quant", quant.scale, "'s scale").broadcast(grouping_.bias_shape(outputs)),
          check_("quant", quant.offset, "'s offset").broadcast(grouping_.bias_shape(outputs))};
}

Projection GroupedLayer::of_group(const Projection& all, int64_t group) const {
  const Quantized w(grouping_.of_w(all.w.values, group), all.w.scale[group], all.w.offset[group]);
  return {w, all.block, grouping_.of_bias(all.bias, group)};
}

bool GroupedLayer::multiply_at_once(const Backend& backend, const Product& whole, Split split) const {
  return grouping_.split() != Split::none && backend.grouped_product &&
         backend.grouped_product({whole, split, grouping_.groups()});
}

void GroupedLayer::multiply(const Backend& backend, const Product& whole, Gate gate) const {
  std::vector<Product> products;
  start_multiplying(backend, products, whole, gate);
  backend.products(products);
}

void GroupedLayer::start_multiplying(const Backend& backend, std::vector<Product>& products, const Product& whole,
                                     Gate gate) const {
  const int64_t width = whole.out.width();
  const auto half = [&](bool second) {
    const auto columns = [&](const TensorView& part) {
      return part ? part.slice(part.rank - 1, second ? width : 0, width) : part;
    };
    return Projection{change_each(w_, columns), block_, columns(bias_)};
  };
  Product all = whole;
  all.linear = half(gate == Gate::second);
  if (gate != Gate::none) all.up = half(gate == Gate::first);
  if (multiply_at_once(backend, all, grouping_.split())) return;

  if (grouping_.split() == Split::m) grouping_.clear_rest(backend, whole.out, 0);
  products.reserve(products.size() + grouping_.count());
  for (int64_t group = 0; group < grouping_.count(); ++group) {
    const TensorView out = grouping_.of_out(whole.out, group);
    if (out.size() == 0) continue;
    products.push_back(
        {.x = change_each(whole.x, [&](const TensorView& part) { return grouping_.of_x(part, group); }),
         .linear = of_group(all.linear, group),
         .up = gate == Gate::none ? Projection{} : of_group(all.up, group),
         .activation = whole.activation,
         .exact = whole.exact,
         .quant = {grouping_.of_bias(whole.quant.scale, group), grouping_.of_bias(whole.quant.offset, group)},
         .out = out});
  }
}

void GroupedLayer::backward(const Backend& backend, const TensorView& x, const TensorView& dz, const TensorView& dx,
                            const TensorView& dw, const TensorView& dbias) const {
  const bool splits_k = grouping_.split() == Split::k;
  std::vector<Product> products;
  const auto add_each = [&](const auto& product_of) {
    for (int64_t group = 0; group < grouping_.count(); ++group)
      products.push_back(product_of(group, grouping_.of_out(dz, group)));
  };
  if (dx && (splits_k ||
             !multiply_at_once(backend, {.x = dz, .linear = {w_.values.transposed(1, 2)}, .out = dx}, Split::m))) {
    add_each([&](int64_t group, const TensorView& own) {
      return Product{
          .x = own, .linear = {grouping_.of_w(w_.values, group).transposed()}, .out = grouping_.of_x(dx, group)};
    });
    grouping_.clear_rest(backend, dx, splits_k ? 1 : 0);
  }
  // dw = xᵀ·dz splits the axis that x·w does not.
  if (dw &&
      !multiply_at_once(backend, {.x = x.transposed(), .linear = {dz}, .out = dw}, splits_k ? Split::m : Split::k)) {
    add_each([&](int64_t group, const TensorView& own) {
      return Product{.x = grouping_.of_x(x, group).transposed(), .linear = {own}, .out = grouping_.of_w(dw, group)};
    });
    if (splits_k) grouping_.clear_rest(backend, dw, 0);
  }
  backend.products(products);
  if (!dbias) return;
  if (splits_k) return sum_each_matrix(backend, dz, dbias);
  backend.sum_groups(dz, grouping_.parts(), dbias.rank == 1 ? dbias.with_axis(0) : dbias);
}

void sum_each_matrix(const Backend& backend, const TensorView& x, const TensorView& out) {
  const Interval rows{0, x.shape[1]};
  for (int64_t group = 0; group < x.shape[0]; ++group) backend.sum_groups(x[group], {&rows, 1}, out.slice(0, group, 1));
}

TemporaryTensor::TemporaryTensor(const Backend& backend, DType dtype, const Shape& shape)
    : view{.dtype = dtype, .device = backend.device, .rank = shape.rank, .shape = shape.extents} {
  for (int64_t axis = shape.rank - 1, stride = 1; axis >= 0; stride *= view.shape[axis--]) view.strides[axis] = stride;
  memory = backend.allocate(view.size() * bit_width(dtype) / 8);
  view.data = memory.data();
}

}  // namespace plait::ops
