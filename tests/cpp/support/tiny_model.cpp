#include "tiny_model.h"

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <random>
#include <span>

#include "plait/core/check.h"

namespace plait::test {
namespace {

constexpr int64_t kWidth = 40;
constexpr int64_t kInner = 70;
constexpr int64_t kHeads = 6;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kHeadDim = 10;
constexpr int64_t kLayers = 2;
constexpr int64_t kWindow = 37;

using Vector = std::vector<double>;
using Tensor = TinyModel::Tensor;

Vector times(const Tensor& matrix, const Vector& x) {
  Vector y;
  for (auto row = matrix.data.begin(); row != matrix.data.end(); row += std::ssize(x)) {
    y.push_back(std::inner_product(x.begin(), x.end(), row, 0.0));
  }
  return y;
}

/// Over each run of as many elements as `gain` has.
Vector rms_norm(const Tensor& gain, Vector x) {
  const int64_t size = std::ssize(gain.data);
  for (auto run = x.begin(); run != x.end(); run += size) {
    const double rms = std::sqrt(std::inner_product(run, run + size, run, 0.0) / static_cast<double>(size) + 1e-6);
    for (int64_t i = 0; i < size; ++i) run[i] *= gain.data[i] / rms;
  }
  return x;
}

Vector rotate(Vector x, int64_t position) {
  for (auto head = x.begin(); head != x.end(); head += kHeadDim) {
    for (int i = 0; i < kHeadDim / 2; ++i) {
      const double angle = static_cast<double>(position) * std::pow(1e4, -2.0 * i / kHeadDim);
      const double a = head[i];
      const double b = head[i + kHeadDim / 2];
      head[i] = a * std::cos(angle) - b * std::sin(angle);
      head[i + kHeadDim / 2] = b * std::cos(angle) + a * std::sin(angle);
    }
  }
  return x;
}

Vector log_softmax(Vector x) {
  double mass = 0;
  for (const double value : x) mass += std::exp(value);
  for (double& value : x) value -= std::log(mass);
  return x;
}

Vector attend(const Vector& query, std::span<const Vector> keys, std::span<const Vector> values) {
  Vector out(query.size());
  for (int64_t head = 0; head < kHeads; ++head) {
    const int64_t shared = head / (kHeads / kKvHeads) * kHeadDim;
    const double* q = &query[head * kHeadDim];
    Vector scores;
    for (const Vector& key : keys) scores.push_back(std::inner_product(q, q + kHeadDim, &key[shared], 0.0));
    for (double& score : scores) score /= std::sqrt(kHeadDim);
    scores = log_softmax(scores);
    for (size_t j = 0; j < values.size(); ++j) {
      for (int64_t i = 0; i < kHeadDim; ++i) out[head * kHeadDim + i] += std::exp(scores[j]) * values[j][shared + i];
    }
  }
  return out;
}

void add(Vector& x, const Vector& y) {
  for (size_t i = 0; i < x.size(); ++i) x[i] += y[i];
}

}  // namespace

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "plait-test-XXXXXX";
  require<Error>(mkdtemp(pattern.data()) != nullptr, "cannot make ", pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void TemporaryFolder::write(const std::filesystem::path& name, const std::string& contents) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << contents;
}

std::string safetensors(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

TinyModel::TinyModel() {
  write("config.json",
        concat(R"({"model_type": "qwen3", "use_sliding_window": true, "max_window_layers": 1, "sliding_window": )",
               kWindow, R"(, "vocab_size": )", kVocabulary, R"(, "max_position_embeddings": )", kPositions,
               R"(, "hidden_size": )", kWidth, R"(, "intermediate_size": )", kInner, R"(, "num_attention_heads": )",
               kHeads, R"(, "num_key_value_heads": )", kKvHeads, R"(, "head_dim": )", kHeadDim,
               R"(, "num_hidden_layers": )", kLayers, "}"));
  make("embed_tokens", {kVocabulary, kWidth});
  make("lm_head", {kVocabulary, kWidth});
  make("norm", {kWidth});
  for (int index = 0; index < kLayers; ++index) {
    const std::string layer = concat("layers.", index, '.');
    make(layer + "input_layernorm", {kWidth});
    make(layer + "self_attn.q_proj", {kHeads * kHeadDim, kWidth});
    make(layer + "self_attn.k_proj", {kKvHeads * kHeadDim, kWidth});
    make(layer + "self_attn.v_proj", {kKvHeads * kHeadDim, kWidth});
    make(layer + "self_attn.q_norm", {kHeadDim});
    make(layer + "self_attn.k_norm", {kHeadDim});
    make(layer + "self_attn.o_proj", {kWidth, kHeads * kHeadDim});
    make(layer + "post_attention_layernorm", {kWidth});
    make(layer + "mlp.gate_proj", {kInner, kWidth});
    make(layer + "mlp.up_proj", {kInner, kWidth});
    make(layer + "mlp.down_proj", {kWidth, kInner});
  }
  write_weights();
}

TinyT5::TinyT5() {
  write("config.json",
        concat(R"({"model_type": "t5", "num_layers": 2, "vocab_size": )", kVocabulary, R"(, "d_model": )", kWidth,
               R"(, "d_ff": )", kInner, R"(, "num_heads": )", kHeads, R"(, "d_kv": )", kHeadDim, "}"));
  make("shared", {kVocabulary, kWidth});
  const auto attention = [&](const std::string& part, const std::string& name) {
    make(part + "layer_norm", {kWidth});
    for (const char* projection : {".q", ".k", ".v"}) make(part + name + projection, {kHeads * kHeadDim, kWidth});
    make(part + name + ".o", {kWidth, kHeads * kHeadDim});
  };
  for (const std::string side : {"encoder", "decoder"}) {
    make(side + ".block.0.layer.0.SelfAttention.relative_attention_bias", {32, kHeads});
    make(side + ".final_layer_norm", {kWidth});
    for (int index = 0; index < 2; ++index) {
      const auto part = [&](int number) { return concat(side, ".block.", index, ".layer.", number, '.'); };
      attention(part(0), "SelfAttention");
      if (side == "decoder") attention(part(1), "EncDecAttention");
      const std::string last = part(side == "decoder" ? 2 : 1);
      make(last + "layer_norm", {kWidth});
      make(last + "DenseReluDense.wi", {kInner, kWidth});
      make(last + "DenseReluDense.wo", {kWidth, kInner});
    }
  }
  write_weights();
}

void RandomModel::make(const std::string& name, const std::vector<int64_t>& shape) {
  std::normal_distribution<float> normal(shape.size() == 1 ? 1.0F : 0.0F, 0.3F);
  Tensor& tensor = tensors[name + ".weight"];
  tensor = {shape, std::vector<float>(shape[0] * (shape.size() == 1 ? 1 : shape[1]))};
  for (float& value : tensor.data) value = normal(random_);
}

void RandomModel::write_weights() const {
  std::vector<std::string> entries;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const size_t begin = data.size();
    data.append(reinterpret_cast<const char*>(tensor.data.data()), tensor.data.size() * sizeof(float));
    entries.push_back(concat('"', name, R"(": {"dtype": "F32", "shape": [)", join(tensor.shape),
                             R"(], "data_offsets": [)", begin, ',', data.size(), "]}"));
  }
  write("model.safetensors", safetensors("{" + join(entries) + "}", data));
}

std::vector<Vector> TinyModel::reference(const TokenIds& tokens) const {
  std::vector<std::vector<Vector>> keys(kLayers);
  std::vector<std::vector<Vector>> values(kLayers);
  std::vector<Vector> log_probs;
  for (int64_t position = 0; position < std::ssize(tokens); ++position) {
    const float* embedding = &tensors.at("embed_tokens.weight").data[tokens[position] * kWidth];
    Vector x(embedding, embedding + kWidth);
    for (int layer = 0; layer < kLayers; ++layer) {
      const auto w = [&](const char* name) -> const Tensor& {
        return tensors.at(concat("layers.", layer, '.', name, ".weight"));
      };
      Vector h = rms_norm(w("input_layernorm"), x);
      const Vector query = rotate(rms_norm(w("self_attn.q_norm"), times(w("self_attn.q_proj"), h)), position);
      keys[layer].push_back(rotate(rms_norm(w("self_attn.k_norm"), times(w("self_attn.k_proj"), h)), position));
      values[layer].push_back(times(w("self_attn.v_proj"), h));
      const int64_t seen = layer == 0 ? position + 1 : std::min(position + 1, kWindow);
      add(x, times(w("self_attn.o_proj"),
                   attend(query, std::span(keys[layer]).last(seen), std::span(values[layer]).last(seen))));
      h = rms_norm(w("post_attention_layernorm"), x);
      const Vector gate = times(w("mlp.gate_proj"), h);
      Vector inner = times(w("mlp.up_proj"), h);
      for (int64_t i = 0; i < kInner; ++i) inner[i] *= gate[i] / (1 + std::exp(-gate[i]));
      add(x, times(w("mlp.down_proj"), inner));
    }
    log_probs.push_back(log_softmax(times(tensors.at("lm_head.weight"), rms_norm(tensors.at("norm.weight"), x))));
  }
  return log_probs;
}

}  // namespace plait::test
