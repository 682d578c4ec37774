#pragma once

#include <array>
#include <optional>
#include <vector>

#include "plait/backend/backend.h"
#include "plait/core/buffer.h"
#include "plait/generate/checkpoint/low_rank_update.h"
#include "plait/generate/checkpoint/tensor_source.h"

namespace plait {

/// Host memory that a matrix passes through: one buffer, and another for a gate's partner.
using PackingMemory = std::array<Buffer, 2>;

/// Stored matrices, joined along their outputs and all cut to the same inputs.
struct JoinedMatrix {
  /// Some outputs of a stored matrix.
  struct Part {
    TensorInfo tensor;
    Interval outputs;
  };

  std::vector<Part> parts;
  Interval inputs;
  bool transposed = false;                // The parts are stored [inputs, outputs].
  const LowRankUpdate* update = nullptr;  // Of the joined matrix, added as it is read.

  int64_t outputs() const;
  /// A type that holds every part's values.
  DType dtype() const;
  /// Reads some outputs into `staging`, as a matrix [outputs, inputs] of type `dtype()`, or of f32 if any of it is
  /// computed.
  TensorView read(const TensorSource& source, Interval wanted, Buffer& staging) const;

  /// The format of a packed matrix that holds the stored blocks as they are, if there is one. The parts must agree, and
  /// the inputs must be cut between blocks.
  std::optional<WeightFormat> block_format() const;
  /// Fills a matrix of any format. If it is gated, the first half of the outputs is the gate.
  void pack(const Backend& backend, const TensorSource& source, const PackedMatrix& matrix,
            PackingMemory& staging) const;
  /// The same, for a matrix in `block_format()`.
  void pack_blocks(const Backend& backend, const PackedMatrix& matrix) const;
};

}  // namespace plait
