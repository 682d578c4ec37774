#include "plait/generate/layers/experts.h"

#include "plait/generate/layers/pass.h"
#include "plait/generate/tuning/tuning.h"

namespace plait {
namespace {

class ExpertsBlock final : public Block {
 public:
  ExpertsBlock(Weights& weights, const Experts& spec) : spec_(spec), own_(weights.shard().of(spec.mixture.count)) {
    if (spec.mixture.rules) weights.backend().route_by_rules.require();
    spec.clamped_swiglu ? load_biased_experts(weights) : load_experts(weights);
    up_.uses = down_.uses = ceil_div(spec.mixture.chosen, weights.shard().ranks);
    down_.scale = spec.out_scale;
    router_ = weights.small_linear({{spec.names.router, spec.mixture.count}}, spec.width,
                                   Weights::Bias{spec.clamped_swiglu.has_value()});
    if (spec.shared) shared_ = load_block(weights, *spec.shared);
    if (!spec.shared_gate.empty()) shared_gate_ = weights.small_linear({{spec.shared_gate, 1}}, spec.width);
  }

  void run(Pass& pass, const TensorView& x) const override {
    const Backend& backend = pass.backend();
    Scratch& scratch = pass.scratch();
    const int64_t tokens = x.shape[0];
    const int64_t chosen = spec_.mixture.chosen;
    const auto integers = [&](std::span<int32_t> memory, std::initializer_list<int64_t> shape) {
      return TensorView::contiguous(memory.data(), DType::int32, shape, x.device);
    };
    Workspace& inner_memory = scratch.next();
    Workspace& row_memory = scratch.next();
    const TensorView inner = inner_memory.matrix(tokens * chosen, up_.weights.outputs);
    TensorView rows = row_memory.matrix(tokens * chosen, x.width());  // The experts' inputs, then outputs.
    const TensorView weights = scratch.next().matrix(tokens, chosen);
    const TensorView ids = integers(scratch.next().array<int32_t>(tokens * chosen), {tokens, chosen});
    const TensorView row_of = integers(scratch.next().array<int32_t>(tokens * chosen), {tokens, chosen});
    const std::span<int32_t> counts = scratch.next().array<int32_t>(own_.size());
    const auto multiply = [&](const Linear& linear, const TensorView& input, const TensorView& out,
                              Activation activation) {
      pass.matmul({.x = input,
                   .weights = linear.weights,
                   .bias = pass.adapted_bias(linear, input, ids, row_of),
                   .activation = activation,
                   .out = out,
                   .scale = linear.scale,
                   .variant = tuned_variant(linear, input.shape[0] / spec_.mixture.count),
                   .groups = counts});
    };

    const RouteArgs route{.logits = pass.project(router_, pass.normalised(spec_.router_norm, x)),
                          .renormalise = spec_.mixture.renormalise,
                          .expert_ids = ids,
                          .weights = weights,
                          .kept = own_.is_owner ? Interval(own_) : Interval{}};
    spec_.mixture.rules ? backend.route_by_rules(route, *spec_.mixture.rules) : backend.route(route);
    backend.moe_permute({.x = pass.normalised(spec_.input_norm, x),
                         .expert_ids = ids,
                         .rows = rows,
                         .row_of = row_of,
                         .counts = integers(counts, {own_.size()})});
    if (const auto clamped = spec_.clamped_swiglu) {
      multiply(up_, rows, inner, Activation::none);
      // Each step writes over the input of the one before.
      const TensorView activated = row_memory.matrix(tokens * chosen, spec_.mixture.inner);
      backend.clamped_swiglu({inner, up_biases_, counts, clamped->alpha, clamped->limit, activated});
      rows = inner_memory.matrix(tokens * chosen, x.width());
      multiply(down_, activated, rows, Activation::none);
    } else {
      multiply(up_, rows, inner, spec_.activation);
      multiply(down_, inner, rows, Activation::none);
    }

    const TensorView shared = shared_ ? pass.run_part(*shared_, x) : TensorView();
    if (shared_gate_) backend.gate({shared, pass.project(*shared_gate_, x), GateArgs::Function::sigmoid});
    pass.output([&](const TensorView& out, const TensorView& residual) {
      backend.moe_unpermute({.rows = rows,
                             .row_of = row_of,
                             .out = out,
                             .weights = weights,
                             .bias = down_biases_,
                             .expert_ids = down_biases_ ? ids : TensorView(),
                             .skip1 = residual,
                             .skip2 = shared});
    });
  }

  void for_each_linear(LinearVisitor visit) override {
    for (Linear* linear : {&up_, &down_, &router_}) visit(*linear, MatmulUse::token);
    if (shared_) shared_->for_each_linear(visit);
  }

 private:
  ExpertMatrices ups(bool gated) const {
    return {spec_.names.block + "experts", "gate_up_proj", spec_.mixture.count,
            2 * spec_.mixture.inner,       spec_.width,    gated};
  }
  ExpertMatrices downs() const {
    return {spec_.names.block + "experts", "down_proj", spec_.mixture.count, spec_.width, spec_.mixture.inner};
  }

  void load_experts(Weights& weights) {
    const std::string& block = spec_.names.block;
    const int64_t width = spec_.width;
    const int64_t count = spec_.mixture.count;
    const int64_t inner = spec_.mixture.inner;
    const bool granite = weights.has(block + "input_linear.weight");
    // compressed-tensors names a stack as it does a layer.
    const std::string ending = granite || weights.has(block + "experts.gate_up_proj.weight") ? ".weight" : "";
    const std::string up = concat(block, granite ? "input_linear" : "experts.gate_up_proj", ending);
    if (weights.has(up)) {
      const std::string down = concat(block, granite ? "output_linear" : "experts.down_proj", ending);
      // Qwen3-VL's are stored transposed. Of its two tensors, at most one is square.
      const bool transposed =
          width == inner ? weights.has(up, {count, width, 2 * inner}) : weights.has(down, {count, inner, width});
      up_ = weights.stacked_experts(ups(/*gated=*/true), up, transposed);
      down_ = weights.stacked_experts(downs(), down, transposed);
      return;
    }
    const bool mixtral = weights.has(block + "experts.0.w1.weight");
    up_ = weights.separate_experts(ups(/*gated=*/true), {mixtral ? "w1" : "gate_proj", mixtral ? "w3" : "up_proj"});
    down_ = weights.separate_experts(downs(), {mixtral ? "w2" : "down_proj"});
  }

  /// As gpt-oss stores them: transposed, or else in MXFP4.
  void load_biased_experts(Weights& weights) {
    weights.backend().clamped_swiglu.require();
    const auto load = [&](const ExpertMatrices& experts, TensorView& biases) {
      const std::string name = concat(experts.module, '.', experts.parameter);
      const std::vector<float> all = weights.host_floats(name + "_bias", {experts.count, experts.outputs});
      biases = weights.constant({all.begin() + own_.begin * experts.outputs, all.begin() + own_.end * experts.outputs},
                                own_.size());
      const bool is_mxfp4 = weights.has(name + "_blocks");
      return weights.stacked_experts(experts, is_mxfp4 ? name + "_blocks" : name, /*transposed=*/!is_mxfp4);
    };
    up_ = load(ups(/*gated=*/false), up_biases_);
    down_ = load(downs(), down_biases_);
  }

  Experts spec_;
  Portion own_;
  Linear router_;
  // The first own expert's matrices. The others' follow them in memory, as `MatmulArgs::groups` expects.
  Linear up_;
  Linear down_;
  TensorView up_biases_;  // Optional: a row for each own expert.
  TensorView down_biases_;
  std::unique_ptr<Block> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace

Mixture::Mixture(int64_t inner, int64_t count, const Json& chosen, bool renormalise)
    : inner(inner), count(count), chosen(read_size(chosen)), renormalise(renormalise) {
  chosen.expect(this->chosen <= count, "at most the number of experts, ", count);
}

ExpertNames ExpertNames::find(const Weights& weights, const std::string& layer) {
  const std::string block = layer + "block_sparse_moe.";
  for (const char* router : {"gate", "router", "router.layer"}) {
    if (weights.has(concat(block, router, ".weight"))) return {block, block + router};
  }
  return {layer + "mlp.", layer + "mlp.gate"};
}

std::unique_ptr<Block> load_block(Weights& weights, const Experts& experts) {
  return std::make_unique<ExpertsBlock>(weights, experts);
}

}  // namespace plait
