#pragma once

#include <span>
#include <vector>

#include "plait/generate/model.h"
#include "plait/generate/step.h"
#include "plait/generate/workspace.h"

namespace plait {

/// Runs steps through a model, by launching the back end's kernels.
class Runner {
 public:
  explicit Runner(const Model& model) : model_(model), decoder_(model.decoder), backend_(model.backend) {}

  /// One choice for each of the step's selections, valid until the next call.
  std::span<const Choice> run(const Step& step);

 private:
  /// What the layers need of a step, on the device.
  struct Batch {
    std::span<const int32_t> slots;
    std::span<const BatchedSequence> sequences;
    std::span<const int32_t> block_table;
    TensorView rope_table;
  };

  TensorView forward(const Step& step);
  TensorView normalise(const Norm& norm, const TensorView& x, const TensorView& out) const;
  TensorView normalise(const Norm& norm, const TensorView& x);
  TensorView project(const Linear& linear, const TensorView& x, Activation activation, Workspace& memory) const;
  void add_projection(const Linear& linear, const TensorView& x, const TensorView& residual) const;
  TensorView attend(int64_t layer, const TensorView& x, const Batch& batch);
  TensorView keep_rows(std::span<const int32_t> rows, const TensorView& x, Workspace& memory) const;
  void choose(const Step& step, const TensorView& hidden);

  const Model& model_;
  const Decoder& decoder_;
  const Backend& backend_;

  Workspace tokens_{backend_};
  Workspace positions_{backend_};
  Workspace slots_{backend_};
  Workspace sequences_{backend_};
  Workspace block_table_{backend_};
  Workspace output_rows_{backend_};
  Workspace selections_{backend_};
  Workspace edits_{backend_};
  Workspace device_choices_{backend_};

  Workspace rope_table_{backend_};
  Workspace residual_{backend_};
  Workspace narrow_{backend_};  // Normalised rows, then attention's output.
  Workspace wide_{backend_};    // Queries, keys and values, then the feed-forward's inner rows, then logits.
  Workspace output_residual_{backend_};

  std::vector<Choice> choices_;
};

}  // namespace plait
