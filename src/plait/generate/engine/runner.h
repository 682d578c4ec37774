#pragma once

#include <functional>
#include <span>
#include <vector>

#include "plait/core/function_ref.h"
#include "plait/generate/engine/model.h"
#include "plait/generate/engine/step_uploader.h"
#include "plait/generate/layers/pass.h"

namespace plait {

/// Runs steps through a model: its encoder, its decoder, its head, and the choice of tokens.
class Runner {
 public:
  using ComputeMasks = FunctionRef<std::span<const uint32_t>()>;

  /// Logits are computed at most this many rows at a time, which bounds their memory.
  static constexpr int64_t kLogitRows = 72;

  Runner(const Model& model, TensorParallelGroup& group)
      : model_(model), group_(group), network_(model.network), backend_(model.backend) {}

  /// Returns the choices of the step's selections, valid until the next call. All ranks run the step, and only rank 0
  /// selects tokens. If the step has masks, `compute_masks` is called for them after the decoder has been launched.
  /// `hidden` is what the step's `hidden_rows` are rows of.
  std::span<const Choice> run(const Step& step, ComputeMasks compute_masks = kNoMasks, const TensorView& hidden = {});

  /// The final hidden states of the last step's output rows, or after `keep_all_rows`, of all its rows.
  const TensorView& hidden() const { return hidden_; }
  void keep_all_rows() { keeps_all_rows_ = true; }

  void replace_matmul(Pass::Matmul matmul) { pass_.replace_matmul(std::move(matmul)); }

  /// If set, it sees all logits, a few rows at a time and in order.
  std::function<void(const TensorView&)> on_logits;

 private:
  static constexpr auto kNoMasks = [] { return std::span<const uint32_t>(); };

  std::span<const uint32_t> upload(std::span<const uint32_t> masks);
  void encode(const UploadedStep& step);
  TensorView decode(const UploadedStep& step);
  TensorView output_rows(const UploadedStep& step);
  void choose(const UploadedStep& step, const TensorView& hidden, std::span<const uint32_t> masks,
              std::span<Choice> choices);
  TensorView logits_of(const TensorView& hidden, int64_t kept_tokens);

  const Model& model_;
  TensorParallelGroup& group_;
  const Network& network_;
  const Backend& backend_;

  Pass pass_{backend_, group_};
  StepUploader uploader_{backend_};
  Workspace encoder_pages_{backend_};
  Workspace output_rows_{backend_};
  Workspace transformed_{backend_};
  Workspace device_masks_{backend_};
  Workspace device_choices_{backend_};
  std::vector<Choice> choices_;
  bool keeps_all_rows_ = false;
  TensorView hidden_;
};

}  // namespace plait
