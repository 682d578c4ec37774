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
  Runner(const Model& model, Peers& peers)
      : model_(model), peers_(peers), network_(model.network), backend_(model.backend) {}

  /// The choices of the step's selections, valid until the next call. All ranks run it, and rank 0 selects.
  std::span<const Choice> run(const Step& step);

 private:
  /// What attention reads, on the device.
  struct Keys {
    KvPages pages;
    std::span<const BatchedSequence> sequences;
    std::span<const int32_t> block_table;
  };

  /// A batch on its way through a stack.
  struct Pass {
    const Stack& stack;
    HeadPortion heads;
    TensorView x;  // The residual stream.
    Keys own;
    std::span<const int32_t> slots;
    TensorView cos;  // RoPE's, if there is one.
    TensorView sin;
  };

  void encode(const Step& step);
  TensorView decode(const Step& step);
  void choose(const Step& step, const TensorView& hidden);
  TensorView logits_of(const TensorView& hidden);

  Pass begin(const Stack& stack, const TokenBatch& batch, const KvPages& pages);
  void embed(const Stack& stack, const TokenBatch& batch, std::span<const int32_t> positions, const TensorView& x);
  TensorView attend_to_self(const Pass& pass, const Layer& layer, int64_t page_layer);
  void normalise_heads(const Norm& norm, const TensorView& heads, int64_t head_dim, Portion own);
  TensorView attend_to_source(const Pass& pass, const Layer& layer, const Keys& source, int64_t page_layer);
  TensorView attend(const Keys& keys, AttentionArgs args);
  void feed_forward(const Pass& pass, const Layer& layer);
  void mix_experts(const Pass& pass, const FeedForward& experts, const Routing& routing, const TensorView& x);
  TensorView end(const Pass& pass);

  TensorView residual_of(const Pass& pass) const { return peers_.shard().is_last() ? pass.x : TensorView(); }
  TensorView input_of_part(const Pass& pass, const Norm& norm);
  void add_output_of_part(const Pass& pass, const Norm& norm, const Linear& linear, const TensorView& inner) const;
  TensorView normalise(const Norm& norm, const TensorView& x, const TensorView& out) const;
  TensorView project(const Linear& linear, const TensorView& x, Workspace& memory,
                     Activation activation = Activation::none) const;
  TensorView keep_rows(std::span<const int32_t> rows, const TensorView& x, Workspace& memory) const;

  const Model& model_;
  Peers& peers_;
  const Network& network_;
  const Backend& backend_;

  Workspace ids_{backend_};
  Workspace positions_{backend_};
  Workspace slots_{backend_};
  Workspace sequences_{backend_};
  Workspace block_table_{backend_};
  Workspace cross_sequences_{backend_};
  Workspace cross_block_table_{backend_};
  Workspace output_rows_{backend_};
  Workspace selections_{backend_};
  Workspace edits_{backend_};
  Workspace device_choices_{backend_};

  Workspace encoder_pages_{backend_};
  Workspace rope_table_{backend_};
  Workspace residual_{backend_};
  Workspace narrow_{backend_};  // Normalised rows, then attention's output.
  Workspace wide_{backend_};    // Queries, keys and values, then the feed-forward's inner rows, then logits.
  Workspace output_residual_{backend_};
  Workspace gathered_{backend_};  // What other ranks have of some rows.
  Workspace expert_ids_{backend_};
  Workspace expert_weights_{backend_};
  Workspace expert_counts_{backend_};
  Workspace row_of_{backend_};
  Workspace expert_rows_{backend_};  // The experts' inputs, then their outputs.

  std::vector<Choice> choices_;
};

}  // namespace plait
