// The matrices that would expand a latent vector are applied to the queries and to the results instead. What is left is
// ordinary attention with one key-value head, whose keys and values are both the cached vector.

#include "plait/generate/layers/latent_attention.h"

#include "plait/generate/layers/heads.h"

namespace plait {
namespace {

class LatentAttentionBlock final : public Block {
 public:
  LatentAttentionBlock(Weights& weights, const LatentAttention& spec)
      : spec_(spec), own_({spec.width, spec.heads, 1, spec.rank + spec.rotated_dim}, weights) {
    constexpr float kEpsilon = 1e-6F;  // Whatever the model's other norms have.
    const Weights::Bias bias{spec.bias};
    const int64_t query_dim = spec.plain_dim + spec.rotated_dim;
    if (const auto rank = spec.query_rank) {
      query_latent_ = {weights.linear({{spec.name + "q_a_proj", *rank}}, spec.width, bias),
                       load_rms_norm(weights, spec.name + "q_a_layernorm", *rank, kEpsilon)};
    }
    const Weights::Part queries{spec.name + (spec.query_rank ? "q_b_proj" : "q_proj"), spec.heads * query_dim,
                                own_.queries.times(query_dim)};
    query_ = weights.linear({queries}, spec.query_rank.value_or(spec.width), Weights::Bias::no);
    latent_ = {weights.linear({{spec.name + "kv_a_proj_with_mqa", own_.head_dim()}}, spec.width, bias),
               load_rms_norm(weights, spec.name + "kv_a_layernorm", spec.rank, kEpsilon)};

    const auto expansions = Weights::Part::fused(
        spec.name + "kv_b_proj", {spec.heads * spec.plain_dim, spec.heads * spec.value_dim}, spec.heads);
    for (int64_t head = own_.queries.begin; head < own_.queries.end; ++head) {
      const Portion one{{head, head + 1}};
      const auto own_rows = [&](const char* name, int64_t outputs, int64_t inputs) {
        return weights.linear({{spec.name + name, spec.heads * outputs, one.times(outputs)}}, inputs,
                              Weights::Bias::no);
      };
      if (weights.has(spec.name + "k_b_proj.weight")) {  // The two are stored apart, each as it is used.
        to_latent_.push_back(own_rows("k_b_proj", spec.rank, spec.plain_dim));
        to_value_.push_back(own_rows("v_b_proj", spec.value_dim, spec.rank));
        continue;
      }
      to_latent_.push_back(weights.transposed_linear(expansions[0].keeping(one.times(spec.plain_dim)), spec.rank));
      to_value_.push_back(
          weights.linear({expansions[1].keeping(one.times(spec.value_dim))}, spec.rank, Weights::Bias::no));
    }
    out_ = weights.summed_linear({spec.name + "o_proj", spec.width}, spec.heads * spec.value_dim,
                                 own_.queries.times(spec.value_dim), bias);
  }

  void run(Pass& pass, const TensorView& x) const override {
    const Backend& backend = pass.backend();
    const int64_t cached_dim = own_.head_dim();
    const TensorView cached = compress(pass, latent_, x).split_last(cached_dim);
    backend.rope(spec_.rope.rotation(pass, cached.slice(2, spec_.rank, spec_.rotated_dim)));
    const BlockState state = pass.state();
    backend.store_kv({.keys = cached, .values = cached, .slots = state.slots, .pages = own_.pages(state)});

    const int64_t query_dim = spec_.plain_dim + spec_.rotated_dim;
    const TensorView queries = pass.project(query_, query_latent_ ? compress(pass, *query_latent_, x) : x);
    const TensorView absorbed = by_head(pass, to_latent_, queries, cached_dim).split_last(cached_dim);
    ops::Rope rotation =
        spec_.rope.rotation(pass, queries.split_last(query_dim).slice(2, spec_.plain_dim, spec_.rotated_dim));
    rotation.out = absorbed.slice(2, spec_.rank, spec_.rotated_dim);
    backend.rope(rotation);

    const TensorView means = own_.attend(pass, pass.batch().own, {.queries = absorbed, .scale = spec_.scale});
    pass.output(out_, by_head(pass, to_value_, means, spec_.value_dim));
  }

  void for_each_linear(LinearVisitor visit) override {
    for (Linear* linear : {&query_, &latent_.linear, &out_}) visit(*linear, MatmulUse::token);
    if (query_latent_) visit(query_latent_->linear, MatmulUse::token);
    for (auto* heads : {&to_latent_, &to_value_}) {
      for (Linear& linear : *heads) visit(linear, MatmulUse::token);
    }
  }

  std::vector<StateSpec> state(const Backend& backend, DType kv_dtype) const override {
    return {{{StateKind::tokens}, own_.page_bytes(backend, kv_dtype)}};
  }

 private:
  /// The norm covers the first of the linear layer's outputs.
  struct Compression {
    Linear linear;
    Norm norm;
  };

  static TensorView compress(Pass& pass, const Compression& compression, const TensorView& x) {
    const TensorView all = pass.project(compression.linear, x);
    const TensorView latent = all.slice(1, 0, compression.norm.gain.width());
    pass.backend().norm(compression.norm.args(latent, latent));
    return all;
  }

  /// Multiplies the first channels of each head of `x` by that head's matrix, into the first of its `out_dim` channels.
  static TensorView by_head(Pass& pass, const std::vector<Linear>& linears, const TensorView& x, int64_t out_dim) {
    const int64_t heads = std::ssize(linears);
    const TensorView out = pass.scratch().next().matrix(x.shape[0], heads * out_dim);
    for (int64_t head = 0; head < heads; ++head) {
      const PackedMatrix& matrix = linears[head].weights;
      pass.matmul(pass.adapted_matmul(linears[head], x.slice(1, head * x.width() / heads, matrix.inputs),
                                      out.slice(1, head * out_dim, matrix.outputs)));
    }
    return out;
  }

  LatentAttention spec_;
  OwnHeads own_;
  std::optional<Compression> query_latent_;
  Linear query_;
  Compression latent_;
  std::vector<Linear> to_latent_;
  std::vector<Linear> to_value_;
  Linear out_;
};

}  // namespace

std::unique_ptr<Block> load_block(Weights& weights, const LatentAttention& attention) {
  return std::make_unique<LatentAttentionBlock>(weights, attention);
}

}  // namespace plait
