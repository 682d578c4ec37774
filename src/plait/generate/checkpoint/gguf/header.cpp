#include "plait/generate/checkpoint/gguf/header.h"

#include <algorithm>
#include <iomanip>
#include <utility>

#include "plait/core/integers.h"
#include "plait/generate/checkpoint/gguf/bit_fields.h"

namespace plait::gguf {
namespace {

// The largest models have headers of 16 MiB, with 100 keys and 2,000 tensors.
constexpr int64_t kLargestHeader = 128 * kMiB;
constexpr uint64_t kMostEntries = 65536;
constexpr uint32_t kMostAxes = 4;
constexpr int64_t kMostParts = 99999;
constexpr int64_t kHeaderBytesPerRead = 256 * kKiB;

/// Reads a header from its start. Its memory grows only by bytes that the file has.
class HeaderParser {
 public:
  explicit HeaderParser(const std::filesystem::path& path) : file_(std::make_shared<File>(path)) {}

  Header parse() {
    check_format();
    const auto tensors = next<uint64_t>();
    const auto keys = next<uint64_t>();
    check(std::max(tensors, keys) <= kMostEntries, "it claims ", tensors, " tensors and ", keys,
          " keys, and the limit of each is ", kMostEntries);
    Header header{{file_->path()}};
    for (uint64_t index = 0; index < keys; ++index) {
      const std::string key = printable(next_text());
      check(header.metadata.values.emplace(key, next_value(key)).second, "it has the key ", key, " twice");
    }
    for (uint64_t index = 0; index < tensors; ++index) {
      const std::string name = printable(next_text());
      check(header.tensors.emplace(name, next_tensor(name)).second, "it has the tensor ", name, " twice");
    }
    place_tensors(header);
    return header;
  }

 private:
  void check(bool holds, const auto&... problem) const {
    require<CheckpointError>(holds, file_->path().native(), " is cut short or damaged: ", problem...);
  }

  /// Passes `count` items, and says where they begin.
  const char* take(uint64_t count, int64_t item_bytes = 1) {
    if (count > static_cast<uint64_t>(std::ssize(bytes_) - position_) / item_bytes) read_more(count, item_bytes);
    const char* const start = bytes_.data() + position_;
    position_ += static_cast<int64_t>(count) * item_bytes;
    return start;
  }

  void read_more(uint64_t count, int64_t item_bytes) {
    const auto ends_by = [&](int64_t end) { return count <= static_cast<uint64_t>(end - position_) / item_bytes; };
    check(ends_by(file_->size()), "its header runs past the file's ", file_->size(), " bytes");
    check(ends_by(kLargestHeader), "its header runs past the limit of ", ByteCount{kLargestHeader});
    const int64_t known = std::ssize(bytes_);
    const int64_t needed = position_ + static_cast<int64_t>(count) * item_bytes;
    bytes_.resize(std::min(round_up(needed, kHeaderBytesPerRead), file_->size()));
    file_->read(known, std::ssize(bytes_) - known, &bytes_[known]);
  }

  template <class Number>
  Number next() {
    return load<Number>(take(sizeof(Number)));
  }

  std::string_view next_text() {
    const auto length = next<uint64_t>();
    return {take(length), length};
  }

  void check_format() {
    const std::string& path = file_->path().native();
    file_->reject_lfs_pointer();
    require<CheckpointError>(file_->size() >= 4 && std::string_view(take(4), 4) == "GGUF", path,
                             " is a file, but not GGUF; give a GGUF file, or the folder that holds config.json and the "
                             "safetensors");
    const auto version = next<uint32_t>();
    require<CheckpointError>(version == 0 || version % 65536 != 0, path,
                             " is big-endian, and only little-endian GGUF is read");
    require<CheckpointError>(version == 2 || version == 3, path, " is GGUF of version ", version,
                             ", and only 2 and 3 are read");
  }

  ValueType next_value_type(const std::string& key) {
    const auto number = next<uint32_t>();
    check(number <= static_cast<uint32_t>(ValueType::f64), key, " has the unknown type ", number);
    return static_cast<ValueType>(number);
  }

  Value next_value(const std::string& key) {
    const ValueType outer = next_value_type(key);
    const bool is_list = outer == ValueType::list;
    const ValueType type = is_list ? next_value_type(key) : outer;
    check(type != ValueType::list, key, " is a list of lists");
    const uint64_t count = is_list ? next<uint64_t>() : 1;
    const int64_t start = position_;
    if (type == ValueType::text) {
      for (uint64_t index = 0; index < count; ++index) next_text();
    } else {
      take(count, value_bytes(type));
    }
    return {type, is_list, static_cast<int64_t>(count), bytes_.substr(start, position_ - start)};
  }

  const TensorType* next_tensor_type(const std::string& name) {
    const auto id = next<uint32_t>();
    std::vector<std::string_view> known;
    for (const auto types : {scalar_types(), lattice_types()}) {
      const auto found = std::ranges::find(types, id, &TensorType::id);
      if (found != types.end()) return &*found;
      for (const TensorType& type : types) known.push_back(type.name);
    }
    fail<CheckpointError>(file_->path().native(), ": tensor ", name, " has type number ", id,
                          ", which is none of those implemented (", join(known), ")");
  }

  Tensor next_tensor(const std::string& name) {
    const auto axes = next<uint32_t>();
    check(1 <= axes && axes <= kMostAxes, "tensor ", name, " has ", axes, " axes");
    Tensor tensor{.file = file_, .values = 1};
    for (uint32_t axis = 0; axis < axes; ++axis) {
      const auto size = next<int64_t>();
      // No type spends less than a bit on a value.
      check(1 <= size && size <= 8 * file_->size() / tensor.values, "tensor ", name, " cannot have an axis of ", size,
            " in a file of ", file_->size(), " bytes, so the file is cut short or damaged");
      tensor.values *= size;
      tensor.shape.insert(tensor.shape.begin(), size);
    }
    tensor.type = next_tensor_type(name);
    check(tensor.shape.back() % tensor.type->block_values == 0, "the rows of tensor ", name, ", of ",
          tensor.shape.back(), " values, are not whole blocks of ", tensor.type->name);
    tensor.offset = next<int64_t>();
    return tensor;
  }

  /// Makes the offsets count from the start of the file.
  void place_tensors(Header& header) const {
    const Json stated = header.metadata["general.alignment"];
    const auto alignment = stated.value_or<int32_t>(32);
    stated.expect(alignment > 0 && std::has_single_bit(static_cast<uint32_t>(alignment)), "a power of two");
    const int64_t start = round_up(position_, alignment);
    std::vector<std::pair<int64_t, int64_t>> extents;
    for (auto& [name, tensor] : header.tensors) {
      check(0 <= tensor.offset && tensor.offset <= file_->size() - start - tensor.bytes(), "tensor ", name,
            " runs past the file's ", file_->size(), " bytes");
      check(tensor.offset % alignment == 0, "tensor ", name, " is not aligned to ", alignment, " bytes");
      tensor.offset += start;
      extents.emplace_back(tensor.offset, tensor.offset + tensor.bytes());
    }
    std::ranges::sort(extents);
    for (size_t index = 1; index < extents.size(); ++index) {
      check(extents[index - 1].second <= extents[index].first, "two tensors overlap at byte ", extents[index].first);
    }
  }

  std::shared_ptr<const File> file_;
  std::string bytes_;  // The start of the file.
  int64_t position_ = 0;
};

std::string part_suffix(int64_t index, int64_t count) {
  return concat('-', std::setfill('0'), std::setw(5), index + 1, "-of-", std::setw(5), count, ".gguf");
}

Header join_parts(Header given, int64_t count) {
  const std::string path = given.metadata.file;
  const Json number = given.metadata["split.no"];
  const auto own = number.as<int64_t>();
  number.expect(0 <= own && own < count, "below split.count, ", count);
  const std::string suffix = part_suffix(own, count);
  require<CheckpointError>(path.ends_with(suffix), path, " is part ", own + 1, " of ", count,
                           ", and the others can be found only if its name ends in ", suffix);
  Header whole;
  for (int64_t index = 0; index < count; ++index) {
    const std::string name = path.substr(0, path.size() - suffix.size()) + part_suffix(index, count);
    require<CheckpointError>(std::filesystem::exists(name), "part ", index + 1, " of ", count, " is missing: ", name);
    Header part = index == own ? std::exchange(given, {}) : HeaderParser(name).parse();
    for (const auto& [key, expected] : {std::pair("split.no", index), std::pair("split.count", count)}) {
      part.metadata[key].expect(part.metadata[key].as<int64_t>() == expected, expected, ", as the name says");
    }
    if (index == 0) whole.metadata = std::move(part.metadata);
    whole.tensors.merge(part.tensors);
    if (!part.tensors.empty())
      fail<CheckpointError>(name, " has the tensor ", part.tensors.begin()->first, ", as an earlier part does");
  }
  const Json total = whole.metadata["split.tensors.count"];
  total.expect(total.as<int64_t>() == std::ssize(whole.tensors), "the ", whole.tensors.size(), " that the parts hold");
  return whole;
}

}  // namespace

Header read_header(const std::filesystem::path& path) {
  Header header = HeaderParser(path).parse();
  const Json parts = header.metadata["split.count"];
  const auto count = parts.value_or<int64_t>(1);
  parts.expect(count <= kMostParts, "at most ", kMostParts);
  if (count > 1) return join_parts(std::move(header), count);
  return header;
}

}  // namespace plait::gguf
