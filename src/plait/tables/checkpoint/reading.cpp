#include "plait/core/checksum.h"
#include "plait/core/interruption.h"
#include "plait/core/safetensors.h"
#include "plait/tables/checkpoint/chain.h"
#include "plait/tables/checkpoint/files.h"
#include "plait/tables/formulas.h"
#include "plait/tables/runs.h"

namespace plait::tables {
namespace {

constexpr int64_t kPieceBytes = 4 * kMiB;
constexpr int64_t kPieceIds = 16384;

/// Reads a tensor from start to end, and throws at the end if its checksum is wrong.
class TensorReader {
 public:
  TensorReader(const StoredTensor& tensor, std::string name, const Json& entry)
      : tensor_(tensor), name_(std::move(name)), expected_(hex_from(entry["checksums"][name_])) {
    read({});
  }

  int64_t length() const { return tensor_.shape[0]; }

  void read(std::span<std::byte> piece) {
    Interruption::heed();
    tensor_.file->read(tensor_.offset + done_, std::ssize(piece), piece.data());
    checksum_.add(piece);
    done_ += std::ssize(piece);
    require<CheckpointError>(done_ < tensor_.bytes || checksum_.value() == expected_, tensor_.file->path().native(),
                             " is damaged: the checksum of its tensor ", name_, " is wrong");
  }

  /// The next `count` elements, valid until the next call.
  template <class T>
  std::span<const T> next(int64_t count) {
    const std::span<T> piece(ensure_capacity<T>(piece_, count), count);
    read(std::as_writable_bytes(piece));
    return piece;
  }

 private:
  const StoredTensor& tensor_;
  std::string name_;
  uint64_t expected_;
  Checksum checksum_;
  int64_t done_ = 0;
  Buffer piece_;
};

StoredTensors open_checked(const std::filesystem::path& path, const Json& entry) {
  const File file(path);
  int64_t length = 0;
  file.read(0, sizeof length, &length);
  require<CheckpointError>(0 <= length && length <= std::min(file.size(), Json::kMaxBytes) &&
                               Checksum::of(file.read(sizeof length, length)) == hex_from(entry["header"]),
                           path.native(), " is damaged: the checksum of its header is wrong");
  return open_safetensors(path);
}

}  // namespace

class ShardReader::Columns {
 public:
  Columns(const std::filesystem::path& folder, Json entry)
      : path_(folder / file_named_by(entry)), entry_(std::move(entry)), tensors_(open_checked(path_, entry_)) {}

  TensorReader ids(const std::string& name) const {
    const auto found = tensors_.find(name);
    return column(name, DType::int64, {found != tensors_.end() ? found->second.bytes / int64_t{sizeof(int64_t)} : 0});
  }

  TensorReader column(const std::string& name, DType dtype, const std::vector<int64_t>& shape) const {
    const auto found = tensors_.find(name);
    require<CheckpointError>(
        found != tensors_.end() && found->second.type_name == safetensors_name(dtype) && found->second.shape == shape,
        path_.native(), " is damaged: it lacks a tensor ", name, " of ", dtype, " [", join(shape), ']');
    return {found->second, name, entry_};
  }

 private:
  std::filesystem::path path_;
  Json entry_;
  StoredTensors tensors_;
};

void ShardReader::read_save(const std::filesystem::path& folder, const Json& table, bool is_latest) {
  const std::vector<Json> entries = table["files"].items();
  for (int writer = 0; writer < std::ssize(entries); ++writer) {
    if (!owner_.overlaps({writer, static_cast<int>(entries.size())})) continue;
    const Columns file(folder, entries[writer]);
    read_entries(file, /*with_rows=*/true);
    if (!rows_only_) read_entries(file, /*with_rows=*/false);
    // Erased ids are read after the entries: an id that a save both erases and holds was added again.
    for_each_key(file, "erased_ids", [&](Key key) {
      if (erased_later_.find(key) == nullptr) erased_later_.insert(key, EntryKind::counted, 0);
    });
    if (!is_latest || rows_only_) continue;
    read_gradients(file);
    for_each_key(file, "awaiting_ids", [&](Key key) { shard_.await({&key, 1}); });
  }
}

void ShardReader::for_each_key(const Columns& file, const char* name, FunctionRef<void(Key)> visit) const {
  TensorReader ids = file.ids(name);
  for (int64_t done = 0; done < ids.length(); done += kPieceIds) {
    for (const int64_t id : ids.next<int64_t>(std::min(kPieceIds, ids.length() - done))) {
      if (owner_.has(id)) visit(shard_.codec.of(id));
    }
  }
}

void ShardReader::read_entries(const Columns& file, bool with_rows) {
  TieredRows& rows = shard_.rows;
  const MemoryTier& memory = rows.memory();
  const int64_t dim = memory.values().stride;
  const int64_t state_width = memory.state().stride;
  const bool scored = rows.index().has_scores();
  TensorReader ids = file.ids(with_rows ? "ids" : "counted_ids");
  const int64_t length = ids.length();
  TensorReader scores = file.column(with_rows ? "scores" : "counted_scores", DType::int64, {scored ? length : 0});
  TensorReader values =
      with_rows ? file.column("rows", DType::f32, {length, dim}) : file.column("counts", DType::int64, {length});
  std::optional<TensorReader> state;
  if (with_rows && !rows_only_) state.emplace(file.column("state", DType::f32, {length, state_width}));
  const std::vector<float> fresh_state = first_state(shard_.options);

  const int64_t piece = std::clamp<int64_t>(store_.most_rows(memory.row_bytes()) / 2, 1,
                                            std::min(kPieceIds, kPieceBytes / memory.row_bytes()));
  std::vector<Key> keys;
  std::vector<uint32_t> wanted;
  for (int64_t done = 0; done < length; done += piece) {
    const int64_t count = std::min(piece, length - done);
    const auto piece_ids = ids.next<int64_t>(count);
    const auto piece_scores = scores.next<int64_t>(scored ? count : 0);
    const auto counts = values.next<int64_t>(with_rows ? 0 : count);
    keys.resize(count);
    std::ranges::transform(piece_ids, keys.begin(), [&](int64_t id) { return shard_.codec.of(id); });
    wanted.clear();
    rows.index().find_each(keys, [&](uint32_t i, const Entry* newer) {
      if (newer == nullptr && owner_.has(piece_ids[i]) && erased_later_.find(keys[i]) == nullptr) wanted.push_back(i);
    });
    const std::span<const uint32_t> admitted = std::span(wanted).first(with_rows ? wanted.size() : 0);
    rows.reserve(std::ssize(admitted));
    locations_.keys = keys;
    locations_.slots.assign(count, MemoryTier::kDefaultSlot);
    rows.insert(locations_, admitted, wanted, [&](uint32_t i, Entry& entry) {
      if (!with_rows) entry.place = counts[i];
      if (scored) rows.index().score(keys[i], entry) = piece_scores[i];
    });
    if (!with_rows) continue;
    const auto piece_values = values.next<float>(count * dim);
    const auto piece_state = state ? state->next<float>(count * state_width) : std::span(fresh_state);
    for (const uint32_t i : wanted) {
      std::ranges::copy(piece_values.subspan(i * dim, dim), memory.values()[locations_.slots[i]]);
      std::ranges::copy(piece_state.subspan(state ? i * state_width : 0, state_width),
                        memory.state()[locations_.slots[i]]);
    }
  }
}

void ShardReader::read_gradients(const Columns& file) {
  const int64_t dim = shard_.options.dim;
  TensorReader ids = file.ids("gradient_ids");
  TensorReader sums = file.column("gradients", DType::f32, {ids.length(), dim});
  const std::span<const int64_t> all = ids.next<int64_t>(ids.length());
  std::vector<Key> keys;
  std::vector<uint32_t> of_other_ranks;
  for (const int64_t id : all) {
    if (!owner_.has(id)) of_other_ranks.push_back(keys.size());
    keys.push_back(shard_.codec.of(id));
  }
  sums.read(std::as_writable_bytes(std::span(shard_.gradients.stage(keys).data, keys.size() * dim)));
  shard_.gradients.commit(keys, of_other_ranks);
}

std::map<std::string, Dense> read_dense(const std::filesystem::path& folder, const Json& entry) {
  const std::filesystem::path path = folder / file_named_by(entry);
  std::map<std::string, Dense> tensors;
  for (const auto& [name, stored] : open_checked(path, entry)) {
    const std::optional<DType> dtype = safetensors_type(stored.type_name);
    require<CheckpointError>(dtype.has_value(), path.native(), " is damaged: its tensor ", name,
                             " has an unknown type");
    const auto memory = std::make_shared<Buffer>(allocate_host(stored.bytes));
    TensorReader(stored, name, entry).read({memory->data(), static_cast<size_t>(stored.bytes)});
    tensors[name] = {dtype.value(), stored.shape, memory->data(), memory};
  }
  return tensors;
}

}  // namespace plait::tables
