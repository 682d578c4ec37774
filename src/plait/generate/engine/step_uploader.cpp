#include "plait/generate/engine/step_uploader.h"

#include <algorithm>
#include <bit>

namespace plait {
namespace {

/// Rounds up a count that changes from step to step, so that the step's shape seldom changes.
int64_t coarse_bound(size_t count) { return static_cast<int64_t>(std::bit_ceil(std::max<size_t>(count, 128))); }

}  // namespace

template <class T>
std::span<const T> StepUploader::add(const std::vector<T>& items, int64_t room) {
  const size_t first = staging_.size();
  staging_.resize(first + round_up(room * sizeof(T), alignof(std::max_align_t)));
  std::ranges::copy(std::as_bytes(std::span(items)), staging_.begin() + first);
  shape_.push_back(room);
  if (staging_.size() > device_bytes_.size()) return {};
  return {reinterpret_cast<const T*>(device_bytes_.data() + first), items.size()};
}

template <class T>
std::span<const T> StepUploader::add(const std::vector<T>& items) {
  return add(items, std::ssize(items));
}

DeviceSequences StepUploader::add_sequences(const std::vector<BatchedSequence>& sequences) {
  DeviceSequences uploaded{add(sequences)};
  for (const BatchedSequence& sequence : sequences) {
    uploaded.most_queries = std::max<int64_t>(uploaded.most_queries, sequence.queries);
    uploaded.longest = std::max(uploaded.longest, coarse_bound(sequence.length));
  }
  shape_.push_back(uploaded.most_queries);
  shape_.push_back(uploaded.longest);
  return uploaded;
}

DeviceBatch StepUploader::add_batch(const TokenBatch& batch, std::vector<DeviceGroup>& groups) {
  groups.clear();
  for (const auto& [slots, block_table] : batch.groups) {
    groups.push_back({add(slots), add(block_table, coarse_bound(block_table.size()))});
  }
  return {add(batch.tokens),
          add(batch.positions),
          add(batch.token_types),
          add(batch.roles),
          add(batch.regimes),
          add(batch.adapters),
          add_sequences(batch.sequences),
          add_sequences(batch.sources),
          groups};
}

/// Each run of neighbouring output rows of a sequence becomes a sequence that ends with the run.
OutputRows StepUploader::add_outputs(const Step& step) {
  outputs_.clear();
  auto sequence = step.decoder.sequences.begin();
  for (const int32_t row : step.output_rows) {
    while (row >= sequence->first_query + sequence->queries) ++sequence;
    const int32_t position = step.decoder.positions[row];
    auto& runs = outputs_.sequences;
    if (runs.empty() || runs.back().first_page != sequence->first_page || runs.back().length != position) {
      runs.push_back({static_cast<int32_t>(outputs_.positions.size()), 0, position, sequence->first_page});
    }
    ++runs.back().queries;
    ++runs.back().length;
    outputs_.positions.push_back(position);
    if (!step.decoder.regimes.empty()) outputs_.regimes.push_back(step.decoder.regimes[row]);
    if (!step.decoder.adapters.empty()) outputs_.adapters.push_back(step.decoder.adapters[row]);
  }
  return {add(step.output_rows), add(outputs_.positions), add(outputs_.regimes), add(outputs_.adapters),
          add_sequences(outputs_.sequences)};
}

UploadedStep StepUploader::lay_out(const Step& step) {
  clear_all(staging_, shape_);
  UploadedStep uploaded{add_batch(step.encoder, encoder_groups_), add_batch(step.decoder, decoder_groups_),
                        add_outputs(step), add(step.selections)};
  uploaded.edits = add(step.edits, coarse_bound(step.edits.size()));
  shape_.push_back(step.edits.empty() ? 0 : 1);  // Without edits, a back end may launch fewer kernels.
  uploaded.decoder.hidden_rows = add(step.hidden_rows);
  uploaded.vocabulary = step.vocabulary;
  shape_.push_back(step.vocabulary);
  shape_.push_back(reinterpret_cast<intptr_t>(this));  // A draft's steps share a thread with the target's.
  uploaded.copies = add(step.copies);
  shape_.pop_back();
  return uploaded;
}

UploadedStep StepUploader::upload(const Step& step, const TensorView& hidden) {
  UploadedStep uploaded = lay_out(step);
  if (staging_.size() > device_bytes_.size()) {
    device_bytes_ = {};  // Leaves nothing dangling if the allocation below fails.
    device_bytes_ = memory_.array<std::byte>(staging_.size());
    uploaded = lay_out(step);
  }
  uploaded.decoder.hidden = hidden;
  shape_.push_back(reinterpret_cast<intptr_t>(hidden.data));
  backend_.copy(device_bytes_.data(), staging_.data(), std::ssize(staging_));
  return uploaded;
}

}  // namespace plait
