#pragma once

#include <span>
#include <vector>

#include "plait/generate/engine/step.h"
#include "plait/generate/layers/batch.h"
#include "plait/generate/layers/workspace.h"

namespace plait {

/// A `Step` in the device's memory.
struct UploadedStep {
  DeviceBatch encoder;
  DeviceBatch decoder;
  OutputRows outputs;
  std::span<const Selection> selections;
  std::span<const ScoreEdit> edits;
  std::span<const PageCopy> copies;
  int64_t vocabulary = 0;
};

/// Sends each step to the device in one copy.
class StepUploader {
 public:
  explicit StepUploader(const Backend& backend) : backend_(backend) {}

  /// Valid until the next call. `hidden` is what the step's `hidden_rows` are rows of.
  UploadedStep upload(const Step& step, const TensorView& hidden = {});

  /// Everything that the last step's kernel launches depend on, except page copies. Steps with the same shape have
  /// their lists at the same addresses. As a sequence grows, the shape changes only when a length doubles.
  std::span<const int64_t> shape() const { return shape_; }

 private:
  UploadedStep lay_out(const Step& step);
  DeviceBatch add_batch(const TokenBatch& batch, std::vector<DeviceGroup>& groups);
  OutputRows add_outputs(const Step& step);
  DeviceSequences add_sequences(const std::vector<BatchedSequence>& sequences);
  template <class T>
  std::span<const T> add(const std::vector<T>& items, int64_t room);
  template <class T>
  std::span<const T> add(const std::vector<T>& items);

  const Backend& backend_;
  Workspace memory_{backend_};
  std::span<std::byte> device_bytes_;
  std::vector<std::byte> staging_;
  std::vector<int64_t> shape_;
  std::vector<DeviceGroup> encoder_groups_;
  std::vector<DeviceGroup> decoder_groups_;
  TokenBatch outputs_;
};

}  // namespace plait
