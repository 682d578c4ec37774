#pragma once

#include <functional>
#include <map>
#include <span>

#include "plait/generate/checkpoint/matrix_list.h"
#include "plait/generate/engine/logit_reader.h"

namespace plait {

/// A model on the CPU whose matmuls the caller can watch, disturb or stand in for, in order to calibrate a quantiser.
class Probe {
 public:
  /// Computes `out`. If `noise`, [rows, stored outputs], is present, it goes on top of the bias, and is overwritten.
  using Multiply = FunctionRef<void(const TensorView& noise)>;
  /// Is called in place of each matmul, and for experts, in place of each one's. `matrix` is an index in `matrices`.
  using Watcher = FunctionRef<void(int64_t matrix, const TensorView& x, const TensorView& out, Multiply)>;

  /// With `streams_layers`, memory holds the weights of one matmul at a time.
  Probe(const std::filesystem::path& checkpoint, const GeneratorOptions& options, bool streams_layers);

  const ModelInfo& info() const { return reader_.info(); }
  std::span<const ListedMatrix> matrices() const { return list_.matrices; }

  /// As `LogitReader::read`, but in a single step, so that each layer sees all the windows at once.
  void run(std::span<const Window> windows, std::span<float> logits, Watcher watcher);

 private:
  void multiply(const ListedMatrix& matrix, MatmulArgs args, const TensorView& noise);

  MatrixList list_;
  LogitReader reader_;
  std::unique_ptr<const TensorSource> source_;
  std::map<const std::byte*, int64_t> indices_;
  Buffer weights_;
  PackingMemory staging_;
};

}  // namespace plait
