#include "plait/generate/engine/working_memory.h"

#include <numeric>
#include <set>

#include "plait/generate/engine/runner.h"

namespace plait {
namespace {

/// For staging, for cuBLASLt's workspace, and for activations that no matrix's shape tells of.
constexpr int64_t kLeastWorkingBytes = 64 * kMiB;
/// The residual stream, its output rows, its norm, and a block's output or parallel input.
constexpr int64_t kStreamCopies = 4;

/// The floats of activations that one token needs. Blocks take turns in the same workspaces, but unlike blocks may have
/// their largest matrices in different ones.
int64_t floats_for_token(Stack& stack, int64_t ranks) {
  std::set<int64_t> of_blocks;
  for (Sublayer& sublayer : stack.sublayers) {
    int64_t floats = 0;
    sublayer.block->for_each_linear(
        [&](const Linear& linear, MatmulUse) { floats += linear.uses * (linear.weights.inputs + linear.outputs()); });
    of_blocks.insert(floats);
  }
  const auto& per_layer = stack.embeddings.per_layer;
  // `uses` is a rank's average, but a rank has room for every expert that a token chooses.
  return kStreamCopies * stack.width + (per_layer ? 2 * per_layer->table.inputs : 0) +
         ranks * std::reduce(of_blocks.begin(), of_blocks.end());
}

}  // namespace

int64_t working_bytes(Network& network, int64_t tokens, const Backend& backend, int64_t ranks) {
  // The host's memory is taken only as it is used, and the cache seldom fills its share.
  if (backend.commits_memory_on_write) return kLeastWorkingBytes;

  // A matmul of many rows keeps a copy of its inputs, its sums before the epilogue, and quantised weights in bf16.
  int64_t most_inputs = 0;
  int64_t most_sums = 0;
  int64_t most_widened_weights = 0;
  network.for_each_linear([&](const Linear& linear, MatmulUse) {
    if (&linear == &network.head) return;
    const int64_t sums = linear.outputs() * (linear.weights.gated ? 2 : 1);
    most_inputs = std::max(most_inputs, linear.weights.inputs);
    most_sums = std::max(most_sums, sums);
    if (!is_float(linear.weights.format))
      most_widened_weights = std::max(most_widened_weights, sums * linear.weights.inputs);
  });
  const int64_t token_floats = floats_for_token(network.decoder, ranks) + most_inputs + most_sums +
                               (network.encoder ? floats_for_token(*network.encoder, ranks) : 0);
  // The head's sums, its logits, and those of all ranks side by side.
  const int64_t logits = (ranks > 1 ? 3 : 2) * std::min(tokens, Runner::kLogitRows) * network.decoder.vocabulary;
  const int64_t bytes = (tokens * token_floats + logits) * int64_t{sizeof(float)} + most_widened_weights * 2;
  return kLeastWorkingBytes + 2 * bytes;  // A workspace that grows takes twice what it needs.
}

}  // namespace plait
