#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "plait/generate/distributed/tensor_parallel_group.h"
#include "plait/generate/layers/batch.h"
#include "plait/generate/layers/stack.h"
#include "plait/generate/layers/workspace.h"

namespace plait {

/// The memory that holds the state of a stack's blocks.
struct StateMemory {
  std::byte* data = nullptr;
  int64_t page_bytes = 0;
  DType kv_dtype = DType::f32;
};

/// One block's state: its part of page 0, and the pages that the batch uses.
struct BlockState : StateMemory, DeviceGroup {};

/// Runs batches through stacks, and gives the block that is running all that it needs.
class Pass {
 public:
  using Matmul = std::function<void(const MatmulArgs&)>;

  Pass(const Backend& backend, TensorParallelGroup& group) : backend_(backend), group_(group) {}

  /// The stack's output for the rows of `outputs`, or for all rows. It is valid until the next call.
  TensorView run(const Stack& stack, const DeviceBatch& batch, const StateMemory& memory,
                 const std::optional<OutputRows>& outputs = {});
  /// Shows an encoder's output to each block of the decoder.
  void read_source(const Stack& decoder, const DeviceBatch& batch, const StateMemory& memory,
                   const TensorView& encoded);

  /// Unless `matmul` is empty, it is called in place of the back end's from now on.
  void replace_matmul(Matmul matmul) { other_matmul_ = std::move(matmul); }
  /// Blocks multiply by their weights only through this.
  void matmul(const MatmulArgs& args) const { other_matmul_ ? other_matmul_(args) : backend_.matmul(args); }

  const Backend& backend() const { return backend_; }
  TensorParallelGroup& group() const { return group_; }
  const DeviceBatch& batch() const { return batch_; }
  BlockState state(size_t part = 0) const;
  /// [tokens, all layers' channels], if the stack has `PerLayerEmbeddings`.
  const TensorView& per_layer_inputs() const { return per_layer_inputs_; }

  /// Memory that lasts until the block's end.
  Scratch& scratch() { return scratch_; }
  /// activation(linear(x)), in scratch memory.
  TensorView project(const Linear& linear, const TensorView& x, Activation activation = Activation::none);
  /// A bias for each row of x: the layer's own, plus what that row's adapter adds. For a batch without adapters, it is
  /// the layer's own alone. The last two are as in LowRankArgs.
  TensorView adapted_bias(const Linear& linear, const TensorView& x, const TensorView& expert_ids = {},
                          const TensorView& row_of = {});
  /// The call for out = linear(x), with that bias.
  MatmulArgs adapted_matmul(const Linear& linear, const TensorView& x, const TensorView& out);
  /// norm(x) in scratch memory, or without a norm, x.
  TensorView normalised(const std::optional<Norm>& norm, const TensorView& x);
  /// A matrix [tokens, width] that blocks share. `fill` computes it for the first block to ask with this `key`.
  TensorView shared_table(const void* key, int64_t width, FunctionRef<void(const TensorView&)> fill);

  /// Runs a block without state as a part of the running one. Returns this rank's term of its output, in scratch
  /// memory.
  TensorView run_part(const Block& part, const TensorView& x);

  /// Ends a block whose output is linear(inner). A block with state must end this way.
  void output(const Linear& linear, const TensorView& inner);
  /// Ends a block by calling `write`, which sets `out` to the block's output, plus `residual` if that is present.
  void output(FunctionRef<void(const TensorView& out, const TensorView& residual)> write);

 private:
  void embed(const Stack& stack);
  void embed_per_layer(const PerLayerEmbeddings& embeddings, int32_t first_row);
  void join_hidden(const HiddenInput& input);
  TensorView read_stream(const std::optional<Norm>& norm, Workspace& memory);
  void run_sublayer(const TensorView& input);
  void keep_output_rows();
  /// The arguments of `output`'s `write`.
  std::pair<TensorView, TensorView> destination();
  void normalise(const NormArgs& args);
  void run_pending_matmul();
  TensorView keep_rows(const TensorView& x, Workspace& memory) const;

  const Backend& backend_;
  TensorParallelGroup& group_;
  Matmul other_matmul_;

  Workspace stream_memory_{backend_};
  Workspace kept_stream_memory_{backend_};
  Workspace normalised_memory_{backend_};
  Workspace parallel_memory_{backend_};
  Workspace output_memory_{backend_};
  Scratch scratch_{backend_};
  Scratch table_memory_{backend_};

  // For the batch that is running:
  DeviceBatch batch_;
  StateMemory memory_;
  std::vector<std::pair<const void*, TensorView>> tables_;
  TensorView stream_;
  const Sublayer* sublayer_ = nullptr;
  const Sublayer* last_for_all_rows_ = nullptr;
  OutputRows outputs_;
  TensorView per_layer_inputs_;
  TensorView output_;
  TensorView part_output_;  // During `run_part`.
  /// A block's last matmul waits here, so that it can be fused with the norm that follows.
  std::optional<MatmulArgs> pending_matmul_;
};

}  // namespace plait
