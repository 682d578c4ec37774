#pragma once

#include <string>
#include <vector>

#include "plait/core/checksum.h"
#include "plait/core/dtype.h"
#include "plait/core/output_file.h"

namespace plait {

/// Writes tensors whose shapes are known beforehand and whose elements come piece by piece, in bounded memory.
class SafetensorsWriter {
 public:
  struct Tensor {
    int64_t bytes() const;

    std::string name;
    DType dtype;
    std::vector<int64_t> shape;
  };

  SafetensorsWriter(std::filesystem::path path, const std::vector<Tensor>& tensors);

  void append(size_t tensor, std::span<const std::byte> bytes);
  /// Of the JSON that lists the tensors, with its padding.
  uint64_t header_checksum() const { return header_checksum_; }
  /// Syncs the file, and gives each tensor's checksum.
  std::vector<uint64_t> finish();

 private:
  struct Column {
    int64_t offset = 0;
    int64_t end = 0;
    Checksum checksum;
    std::vector<std::byte> unwritten;
  };

  void write(Column& column, std::span<const std::byte> bytes);
  void flush(Column& column);

  OutputFile file_;
  uint64_t header_checksum_ = 0;
  std::vector<Column> columns_;
};

}  // namespace plait
