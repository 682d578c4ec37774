#pragma once

#include <filesystem>

#include "plait/backend/backend.h"
#include "plait/generate/distributed/tensor_parallel_group.h"
#include "plait/generate/generator.h"
#include "plait/generate/layers/pass.h"
#include "plait/generate/models/network.h"
#include "plait/generate/search/defaults.h"

namespace plait {

/// A checkpoint in a device's memory, with room for the state of its sequences.
struct Model {
  const Backend& backend;
  Stream stream;
  Defaults defaults;
  Buffer weight_memory;
  Network network;
  StateLayout layout;
  StateMemory state;
  StateMemory encoder_state;  // The runner supplies its memory, for one step.
  Buffer kv_memory;
  int64_t kv_pages = 0;
  int64_t working_bytes = 0;  // Left free, for what steps allocate.
  ModelInfo info;
  std::vector<std::string> adapter_names;
};

/// Checks the options, the whole checkpoint and the memory that it needs, and only then reads the weights.
Model load_model(const std::filesystem::path& folder, const GeneratorOptions& options, TensorParallelGroup& group,
                 MatrixList* list = nullptr);

/// A model to draft for `target`, on this rank alone.
Model load_draft(const std::filesystem::path& folder, const GeneratorOptions& options, const Model& target);
/// The head for multi-token prediction in the checkpoint that `target` came from. It uses the target's memory too.
Model load_mtp_head(const std::filesystem::path& folder, const GeneratorOptions& options, const Model& target);

}  // namespace plait
