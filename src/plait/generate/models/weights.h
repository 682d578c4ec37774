#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "plait/backend/backend.h"
#include "plait/core/safetensors.h"

namespace plait {

struct Linear {
  PackedMatrix weights;
  TensorView bias;
};

/// Hands a family's description its tensors, checked, converted and placed one after another in one arena.
///
/// Without an arena it only checks and counts, so that a bad or oversized checkpoint is refused before any is read.
class Weights {
 public:
  /// A stored layer: `name`.weight, and perhaps `name`.bias.
  struct Part {
    std::string name;
    int64_t outputs;
  };

  enum class Bias : bool { no, yes };

  Weights(const Backend& backend, const StoredTensors& stored, std::optional<DType> dtype, std::byte* arena = nullptr,
          std::function<void(int64_t)> on_progress = {})
      : backend_(backend), stored_(stored), dtype_(dtype), arena_(arena), on_progress_(std::move(on_progress)) {}

  /// Names may then be stored with or without this in front.
  void allow_prefix(std::string prefix) { prefix_ = std::move(prefix); }
  bool has(const std::string& name) const { return stored_.contains(prefix_ + name) || stored_.contains(name); }

  /// Layers with the same input, stored [outputs, inputs], joined into one.
  Linear linear(std::initializer_list<Part> parts, int64_t inputs, Bias bias);
  /// A layer stored [inputs, outputs], with a bias.
  Linear transposed_linear(const Part& part, int64_t inputs);
  Linear gated_linear(const Part& gate, const Part& up, int64_t inputs, Bias bias);
  /// Token embeddings or the head, which suffer most from few bits and so get at least 8.
  PackedMatrix vocabulary_table(const Part& part, int64_t width);
  /// Never quantised: a step reads only a row of it for each token.
  PackedMatrix position_table(const Part& part, int64_t width);
  /// [1, size] in f32.
  TensorView vector(const std::string& name, int64_t size);
  TensorView constant(std::vector<float> values);

  /// Notes that a tensor which looks like a parameter is not one.
  void ignore(const std::string& name) { used_.insert({name, prefix_ + name}); }
  /// Throws if a weight or bias whose name starts so has not been asked for: config.json describes another model.
  void require_all_used(const std::string& start) const;

  int64_t bytes() const { return bytes_; }
  /// The type of the layers' weights in the file.
  DType stored_dtype() const { return stored_dtype_; }

 private:
  using Stack = std::vector<const StoredTensor*>;

  const StoredTensor& find(const std::string& name, const std::vector<int64_t>& shape);
  Stack find_matrices(std::span<const Part> parts, int64_t inputs);
  PackedMatrix place(PackedMatrix matrix);
  std::byte* place(int64_t bytes);
  PackedMatrix pack(const Stack& weights, const Stack& up, DType dtype);
  TensorView vectors(std::span<const Part> parts, const std::string& suffix);
  TensorView read_rows(const Stack& stack, int64_t first, int64_t count, Buffer& staging) const;

  const Backend& backend_;
  const StoredTensors& stored_;
  std::optional<DType> dtype_;
  std::byte* arena_;
  std::function<void(int64_t)> on_progress_;
  std::string prefix_;
  std::set<std::string> used_;
  int64_t bytes_ = 0;
  DType stored_dtype_ = DType::f32;
  Buffer staging_;
  Buffer up_staging_;
};

}  // namespace plait
