// Loading the experts of a mixture, however they and their adapters are stored.

#include "plait/generate/checkpoint/weights.h"

namespace plait {

Linear Weights::separate_experts(const ExpertMatrices& experts, const std::vector<std::string>& layers) {
  std::vector<std::vector<Part>> parts(experts.count);
  std::vector<JoinedMatrix> stored;
  for (int64_t index = 0; index < experts.count; ++index) {
    for (const std::string& layer : layers) {
      parts[index].push_back({concat(experts.module, '.', index, '.', layer), experts.outputs / std::ssize(layers)});
    }
    stored.push_back(find_layers(parts[index], experts.inputs));
  }
  Linear first = pack_experts(experts, std::move(stored));

  // Before transformers stacked them, PEFT adapted each expert's layers.
  const Portion own = shard_.of(experts.count);
  for (int64_t index = 0; index < experts.count; ++index) {
    if (index < own.begin || index >= own.end) {
      for (Adapter& adapter : adapters_.side_by_side) {
        for (const Part& part : parts[index]) adapter.find_update(part.name, experts.inputs, part.outputs);
      }
      continue;
    }
    for (LowRankTerm term : low_rank_terms(parts[index], experts.inputs, {0, experts.inputs})) {
      term.expert = static_cast<int32_t>(index - own.begin);
      first.adapters.push_back(term);
    }
  }
  return first;
}

Linear Weights::stacked_experts(const ExpertMatrices& experts, const std::string& name, bool transposed) {
  const int64_t rows = transposed ? experts.inputs : experts.outputs;
  const int64_t columns = transposed ? experts.outputs : experts.inputs;
  const TensorInfo stack = find(name, {experts.count, rows, columns});
  std::vector<JoinedMatrix> stored;
  for (int64_t index = 0; index < experts.count; ++index) {
    const Interval own = Interval{0, rows} + index * rows;
    const Interval all{0, columns};
    stored.push_back({{{stack, transposed ? all : own}}, transposed ? own : all, transposed});
  }
  return pack_experts(experts, std::move(stored));
}

/// `stored` has every rank's experts, so that all ranks choose the same format.
Linear Weights::pack_experts(const ExpertMatrices& experts, std::vector<JoinedMatrix> stored) {
  const auto merged = adapters_.merged ? adapters_.merged->find_updates(experts) : std::vector<LowRankUpdate>();
  for (size_t index = 0; index < merged.size(); ++index) stored[index].update = &merged[index];
  const MatrixRole role = experts.parameter == "down_proj" ? MatrixRole::block_output : MatrixRole::layer;
  WeightFormat format = format_for(stored.front(), role);
  for (const JoinedMatrix& matrix : stored) format = common_format(format, format_for(matrix, role));

  const Portion own = shard_.of(experts.count);
  Linear first{pack(stored[own.begin], role, format, experts.gated)};
  for (int64_t index = own.begin + 1; index < own.end; ++index) pack(stored[index], role, format, experts.gated);

  for (int32_t adapter = 0; adapter < std::ssize(adapters_.side_by_side); ++adapter) {
    std::vector<LowRankUpdate> updates = adapters_.side_by_side[adapter].find_updates(experts);
    for (int32_t expert = 0; expert < own.size() && !updates.empty(); ++expert) {
      auto& [rank, down, up] = updates[own.begin + expert];
      first.adapters.push_back({adapter, 0, constant(std::move(down), rank), constant(std::move(up), rank), expert});
    }
  }
  return first;
}

}  // namespace plait
