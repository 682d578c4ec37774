#pragma once

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plait/backend/backend.h"
#include "plait/generate/checkpoint/adapter.h"
#include "plait/generate/checkpoint/format_choice.h"
#include "plait/generate/checkpoint/joined_matrix.h"
#include "plait/generate/checkpoint/matrix_list.h"
#include "plait/generate/checkpoint/stored_layer.h"
#include "plait/generate/checkpoint/tensor_finder.h"
#include "plait/generate/checkpoint/weight_shard.h"

namespace plait {

struct Linear {
  PackedMatrix weights;
  TensorView bias;
  float scale = 1;
  bool is_owner = true;  // As in Portion.
  int64_t uses = 1;      // How many such matrices a token goes through: for experts, the number chosen.
  /// The back end's fastest matmul variant for few, some and many rows. See tuning.h.
  std::array<uint8_t, 3> variants{};
  std::vector<LowRankTerm>
      adapters{};  // Of those that run side by side. If it is gated, the gate's outputs come first.
  /// Joined layers that differ in format are several matrices. These have the outputs after those of `weights`.
  std::vector<PackedMatrix> further_weights{};

  int64_t outputs() const {
    int64_t total = weights.outputs;
    for (const PackedMatrix& matrix : further_weights) total += matrix.outputs;
    return total;
  }
};

struct Adapters {
  std::optional<Adapter> merged;
  std::deque<Adapter> side_by_side;
};

/// Gives a model family its tensors, checked, converted and placed one after another in one arena.
///
/// Without an arena, tensors are only checked and their bytes counted, so that a bad or oversized checkpoint is refused
/// before any weights are read.
class Weights {
 public:
  using Part = StoredLayer;

  enum class Bias : bool { no, yes };

  Weights(const Backend& backend, const TensorSource& source, Adapters& adapters, FormatChoice choose_format,
          WeightShard shard, std::byte* arena = nullptr, std::function<void(int64_t)> on_progress = {});

  const Backend& backend() const { return backend_; }
  const WeightShard& shard() const { return shard_; }

  /// If `list` is not null, matrices are noted there as they are placed.
  void list_matrices(MatrixList* list) { list_ = list; }

  /// Accepts stored names with or without `prefix` in front.
  void allow_prefix(const std::string& prefix);
  bool has(const std::string& name) const { return finder_.has(name); }
  bool has(const std::string& name, const std::vector<int64_t>& shape) const { return finder_.shape_of(name) == shape; }

  /// Declares that layers are stored [inputs, outputs], as in GPT-2 and Paddle, rather than [outputs, inputs].
  void expect_transposed() { transposed_ = true; }

  /// Layers with the same input, joined into one. If there are several, only `Pass::project` can run it.
  Linear linear(const std::vector<Part>& parts, int64_t inputs, Bias bias);
  /// The transpose of a layer's kept outputs: it maps those back to the layer's inputs.
  Linear transposed_linear(const Part& part, int64_t inputs);
  Linear gated_linear(const Part& gate, const Part& up, int64_t inputs, Bias bias);
  /// A layer that is split by inputs, so that the ranks' results must be summed.
  Linear summed_linear(const Part& part, int64_t inputs, Portion kept, Bias bias);
  /// Loads this rank's share of the experts, and returns the first. They are placed one after another, all in one
  /// format. Each is stored as the module's `layers` after its number, or if it is gated, as two.
  Linear separate_experts(const ExpertMatrices& experts, const std::vector<std::string>& layers);
  /// The same, but from one tensor [count, outputs, inputs]. If `transposed`, the last two axes are the other way
  /// round.
  Linear stacked_experts(const ExpertMatrices& experts, const std::string& name, bool transposed);
  /// Token embeddings or the head. Loads the first of `names` that is stored. Tensors with equal contents are held
  /// once. Each rank has its share of the tokens.
  PackedMatrix vocabulary_table(std::span<const std::string> names, int64_t tokens, int64_t width);
  TensorView vocabulary_bias(const std::string& name, int64_t tokens);
  /// A head that is stored like a linear layer, and is not tied to any embeddings.
  PackedMatrix untied_head(const Part& part, int64_t width);
  /// Position embeddings and the like.
  PackedMatrix small_table(const Part& part, int64_t width);
  /// Layers with few outputs that matter much, such as a router, joined into one. They are never quantised.
  Linear small_linear(const std::vector<Part>& parts, int64_t inputs, Bias bias = Bias::no);
  PackedMatrix computed_table(int64_t rows, int64_t width, FunctionRef<float(int64_t, int64_t)> entry);
  /// [1, size] in f32.
  TensorView vector(const std::string& name, int64_t size);
  TensorView constant(std::vector<float> values, int64_t rows = 1);
  /// A small tensor of any rank in host memory, to compute something else from. All zeros without an arena.
  std::vector<float> host_floats(const std::string& name, const std::vector<int64_t>& shape);

  /// Notes that the tensors whose names begin with `start` are not parameters of the model, though they look like some.
  void ignore(const std::string& start);
  /// Throws if a weight or bias whose name begins with `start` has not been loaded, which means that config.json
  /// describes another model.
  void require_all_used(const std::string& start) const { finder_.require_all_used(start); }

  int64_t bytes() const { return bytes_; }
  /// The type of the first layer's weights in the file.
  DType stored_dtype() const { return stored_dtype_.value_or(DType::f32); }

 private:
  /// With the merged adapter's changes. `stand_in` is the stored tensor to use in place of `name`, if there is one.
  TensorInfo find(const std::string& name, const std::vector<int64_t>& shape, bool transposed = false,
                  const std::string& stand_in = "");
  std::vector<LowRankTerm> low_rank_terms(std::span<const Part> parts, int64_t inputs, Interval kept_inputs);
  JoinedMatrix find_layers(std::span<const Part> parts, int64_t inputs);
  Linear load(std::span<const Part> parts, int64_t inputs, Interval kept_inputs, Bias bias);
  std::byte* place(int64_t bytes);
  Linear pack_experts(const ExpertMatrices& experts, std::vector<JoinedMatrix> stored);
  WeightFormat format_for(const JoinedMatrix& stored, MatrixRole role) const;
  PackedMatrix pack(const JoinedMatrix& stored, MatrixRole role, bool gated = false);
  PackedMatrix pack(const JoinedMatrix& stored, MatrixRole role, const WeightFormat& format, bool gated);
  TensorView vectors(std::span<const Part> parts, const std::string& suffix);
  bool hold_the_same(const TensorInfo& a, const TensorInfo& b);

  const Backend& backend_;
  const TensorSource& source_;
  TensorFinder finder_;
  Adapters& adapters_;
  FormatChoice choose_format_;
  WeightShard shard_;
  std::byte* arena_;
  std::function<void(int64_t)> on_progress_;
  bool transposed_ = false;
  std::vector<std::pair<TensorInfo, PackedMatrix>> vocabulary_tables_;
  int64_t bytes_ = 0;
  std::optional<DType> stored_dtype_;
  MatrixList* list_ = nullptr;
  PackingMemory staging_;
};

}  // namespace plait
