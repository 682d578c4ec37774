#include "plait/core/safetensors_writer.h"
#include "plait/tables/checkpoint/chain.h"
#include "plait/tables/checkpoint/files.h"

namespace plait::tables {
namespace {

using TensorHeaders = std::vector<SafetensorsWriter::Tensor>;

/// Returns the file's entry.
JsonObject write_file(const std::filesystem::path& path, const TensorHeaders& headers,
                      FunctionRef<void(SafetensorsWriter&)> fill) {
  SafetensorsWriter writer(path, headers);
  fill(writer);
  const std::vector<uint64_t> sums = writer.finish();
  JsonObject checksums;
  for (size_t i = 0; i < headers.size(); ++i) checksums.set(headers[i].name, to_hex(sums[i]));
  return JsonObject()
      .set("file", path.filename().native())
      .set("bytes", std::filesystem::file_size(path))
      .set("header", to_hex(writer.header_checksum()))
      .set("checksums", checksums);
}

}  // namespace

JsonObject write_shard(const std::filesystem::path& path, Shard& shard, Ownership owner, bool changed_only) {
  const auto owns = [&](Key key) { return owner.has(shard.codec.id(key)); };
  const auto owned = [&](std::span<const Key> keys) { return static_cast<int64_t>(std::ranges::count_if(keys, owns)); };
  int64_t with_rows = 0;
  int64_t with_counts = 0;
  shard.rows.for_each_entry(changed_only, [&](Key key, const Entry& entry, int64_t) {
    if (owns(key)) ++(entry.has_row() ? with_rows : with_counts);
  });
  const std::span<const Key> erased = changed_only ? shard.rows.erased() : std::span<const Key>();
  const std::span<const Key> pending = shard.gradients.keys();
  const std::span<const Key> awaiting = shard.awaiting();
  const int64_t dim = shard.options.dim;
  const int64_t state_width = shard.rows.memory().state().stride;
  const bool scored = shard.rows.index().has_scores();

  enum Column : uint8_t {
    ids,
    rows,
    state,
    scores,
    counted_ids,
    counts,
    counted_scores,
    erased_ids,
    gradient_ids,
    gradients,
    awaiting_ids
  };
  const TensorHeaders headers{{"ids", DType::int64, {with_rows}},
                              {"rows", DType::f32, {with_rows, dim}},
                              {"state", DType::f32, {with_rows, state_width}},
                              {"scores", DType::int64, {scored ? with_rows : 0}},
                              {"counted_ids", DType::int64, {with_counts}},
                              {"counts", DType::int64, {with_counts}},
                              {"counted_scores", DType::int64, {scored ? with_counts : 0}},
                              {"erased_ids", DType::int64, {owned(erased)}},
                              {"gradient_ids", DType::int64, {owned(pending)}},
                              {"gradients", DType::f32, {owned(pending), dim}},
                              {"awaiting_ids", DType::int64, {owned(awaiting)}}};

  return write_file(path, headers, [&](SafetensorsWriter& writer) {
    const auto put = [&](Column column, int64_t value) { writer.append(column, std::as_bytes(std::span(&value, 1))); };
    const auto put_floats = [&](Column column, const void* floats, int64_t count) {
      writer.append(column, {static_cast<const std::byte*>(floats), count * sizeof(float)});
    };
    const auto put_ids = [&](Column column, std::span<const Key> keys) {
      for (const Key key : keys) {
        if (owns(key)) put(column, shard.codec.id(key));
      }
    };
    shard.rows.for_each_row(changed_only, [&](const RowView& row) {
      if (!owns(row.key)) return;
      put(ids, shard.codec.id(row.key));
      put_floats(rows, row.values, dim);
      put_floats(state, row.state, state_width);
      if (scored) put(scores, row.score);
    });
    shard.rows.for_each_entry(changed_only, [&](Key key, const Entry& entry, int64_t score) {
      if (entry.has_row() || !owns(key)) return;
      put(counted_ids, shard.codec.id(key));
      put(counts, entry.place);
      if (scored) put(counted_scores, score);
    });
    put_ids(erased_ids, erased);
    put_ids(gradient_ids, pending);
    put_ids(awaiting_ids, awaiting);
    for (int64_t i = 0; i < std::ssize(pending); ++i) {
      if (owns(pending[i])) put_floats(gradients, shard.gradients.sums()[i], dim);
    }
  });
}

JsonObject write_dense(const std::filesystem::path& path, const std::map<std::string, Dense>& tensors) {
  TensorHeaders headers;
  std::vector<std::span<const std::byte>> contents;
  for (const auto& [name, tensor] : tensors) {
    require(name != "__metadata__", "save: safetensors keeps the name __metadata__ for itself");
    require(std::ranges::all_of(tensor.shape, [](int64_t extent) { return extent >= 0; }), "save: tensor ", name,
            " has a negative extent");
    headers.push_back({name, tensor.dtype, tensor.shape});
    contents.emplace_back(static_cast<const std::byte*>(tensor.data), headers.back().bytes());
  }
  return write_file(path, headers, [&](SafetensorsWriter& writer) {
    for (size_t i = 0; i < contents.size(); ++i) writer.append(i, contents[i]);
  });
}

}  // namespace plait::tables
