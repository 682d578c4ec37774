#include "plait/core/safetensors_writer.h"

#include <numeric>

#include "plait/core/integers.h"
#include "plait/core/interruption.h"
#include "plait/core/json.h"
#include "plait/core/safetensors.h"

namespace plait {

constexpr size_t kColumnBufferBytes = kMiB;

int64_t SafetensorsWriter::Tensor::bytes() const {
  return std::accumulate(shape.begin(), shape.end(), bit_width(dtype) / 8, std::multiplies());
}

SafetensorsWriter::SafetensorsWriter(std::filesystem::path path, const std::vector<Tensor>& tensors)
    : file_(std::move(path)), columns_(tensors.size()) {
  // The widest types come first, which aligns every tensor without the gaps that the format forbids.
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return bit_width(tensors[i].dtype); });
  JsonObject entries;
  int64_t end = 0;
  for (const size_t i : order) {
    const auto& [name, dtype, shape] = tensors[i];
    columns_[i].offset = end;
    end += tensors[i].bytes();
    columns_[i].end = end;
    entries.set(name, JsonObject()
                          .set("dtype", safetensors_name(dtype))
                          .set("shape", shape)
                          .set("data_offsets", std::vector{columns_[i].offset, end}));
  }
  std::string header = entries.text();
  header.resize(round_up(std::ssize(header), kCacheLine) + kCacheLine - sizeof(int64_t), ' ');
  const int64_t header_bytes = std::ssize(header);
  require(header_bytes <= Json::kMaxBytes, "the tensors' names take more than ", Json::kMaxBytes, " bytes");
  header_checksum_ = Checksum::of(header);
  file_.write(0, std::as_bytes(std::span(&header_bytes, 1)));
  file_.write(sizeof header_bytes, std::as_bytes(std::span(header)));
  for (Column& column : columns_) {
    column.offset += sizeof header_bytes + header_bytes;
    column.end += sizeof header_bytes + header_bytes;
  }
}

void SafetensorsWriter::write(Column& column, std::span<const std::byte> bytes) {
  Interruption::heed();
  column.checksum.add(bytes);
  file_.write(column.offset, bytes);
  column.offset += std::ssize(bytes);
}

void SafetensorsWriter::flush(Column& column) {
  write(column, column.unwritten);
  column.unwritten.clear();
}

void SafetensorsWriter::append(size_t tensor, std::span<const std::byte> bytes) {
  Column& column = columns_[tensor];
  if (column.unwritten.size() + bytes.size() > kColumnBufferBytes) flush(column);
  if (bytes.size() > kColumnBufferBytes) return write(column, bytes);
  column.unwritten.insert(column.unwritten.end(), bytes.begin(), bytes.end());
  if (column.offset + std::ssize(column.unwritten) == column.end) write(column, std::exchange(column.unwritten, {}));
}

std::vector<uint64_t> SafetensorsWriter::finish() {
  std::vector<uint64_t> checksums;
  for (const Column& column : columns_) {
    require<Error>(column.offset == column.end, file_.path().native(), " did not get the elements that it was to hold");
    checksums.push_back(column.checksum.value());
  }
  file_.sync();
  return checksums;
}

}  // namespace plait
