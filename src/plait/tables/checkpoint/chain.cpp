#include "plait/tables/checkpoint/chain.h"

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <set>

#include "plait/core/checksum.h"
#include "plait/core/file.h"
#include "plait/core/output_file.h"

namespace plait::tables {
namespace {

namespace fs = std::filesystem;

constexpr const char* kManifest = "manifest.json";
constexpr std::string_view kFormatName = "plait-tables";
constexpr size_t kHexDigits = 16;

std::optional<uint64_t> parse_hex(std::string_view text) {
  uint64_t bits = 0;
  std::from_chars(text.data(), text.data() + text.size(), bits, 16);  // NOLINT(bugprone-unused-return-value)
  return to_hex(bits) == text ? std::optional(bits) : std::nullopt;
}

/// The token of the save that wrote a file, if Plait did.
std::optional<uint64_t> token_in(std::string_view name) {
  constexpr size_t kPrefix = std::string_view("plait-").size();
  constexpr size_t kSealLength = 9;
  constexpr size_t kPart = kPrefix + kHexDigits + kSealLength + 1;
  if (name.size() <= kPart) return std::nullopt;
  const std::optional<uint64_t> token = parse_hex(name.substr(kPrefix, kHexDigits));
  return token && checkpoint_file(*token, name.substr(kPart)) == name ? token : std::nullopt;
}

JsonObject pointer_to(const std::string& file, uint64_t checksum) {
  return JsonObject().set("file", file).set("checksum", to_hex(checksum));
}

void write_synced(const fs::path& path, const std::string& text) {
  const OutputFile file(path);
  file.write(0, std::as_bytes(std::span(text)));
  file.sync();
}

void require_present(const fs::path& path) {
  require<CheckpointError>(access(path.c_str(), F_OK) == 0, "the checkpoint is incomplete: ", path.native(),
                           " is missing");
}

}  // namespace

std::string to_hex(uint64_t bits) { return concat(std::hex, std::setfill('0'), std::setw(kHexDigits), bits); }

uint64_t hex_from(const Json& json) {
  const std::optional<uint64_t> bits = parse_hex(json.as<std::string>());
  json.expect(bits.has_value(), "16 hexadecimal digits");
  return bits.value();
}

std::string file_named_by(const Json& json) {
  auto name = json["file"].as<std::string>();
  json["file"].expect(token_in(name) && name.find('/') == std::string::npos, "the name of one of Plait's files");
  return name;
}

// The name includes a seal, a checksum of the rest of the name, so that no user's file is mistaken for Plait's, not
// even a renamed copy.
std::string checkpoint_file(uint64_t token, std::string_view part) {
  return concat("plait-", to_hex(token), '-', to_hex(Checksum::of(concat(to_hex(token), part))).substr(0, 8), '-',
                part);
}

bool has_manifest(const fs::path& folder) {
  std::error_code error;
  return fs::exists(fs::symlink_status(folder / kManifest, error));
}

Json read_manifest(const fs::path& folder) {
  const fs::path path = folder / kManifest;
  require<CheckpointError>(has_manifest(folder), folder.native(), " holds no finished checkpoint: it has no ",
                           kManifest);
  Json manifest = Json::read(path);
  require<CheckpointError>(manifest["format"].describe() == concat('"', kFormatName, '"'), path.native(),
                           " is not the manifest of a checkpoint of Plait's tables");
  const auto version = manifest["version"].as<int64_t>();
  require<CheckpointError>(version <= kFormatVersion, path.native(), " is from a newer release: it has format version ",
                           version, ", and this Plait reads up to ", kFormatVersion);
  manifest["version"].expect(version >= 1, "1 or more");
  return manifest;
}

Save read_record(const fs::path& folder, const Json& pointer) {
  const std::string name = file_named_by(pointer);
  require_present(folder / name);
  const File file(folder / name);
  const std::string text = file.read(0, std::min(file.size(), Json::kMaxBytes));
  const uint64_t checksum = hex_from(pointer["checksum"]);
  require<CheckpointError>(Checksum::of(text) == checksum, file.path().native(), " is damaged: its checksum is wrong");
  return {name, checksum, Json::parse(text, file.path())};
}

std::vector<Save> read_chain(const fs::path& folder) {
  std::vector<Save> chain{read_record(folder, read_manifest(folder)["latest"])};
  while (const Json parent = chain.back().record["parent"]) chain.push_back(read_record(folder, parent));
  return chain;
}

void check_files(const fs::path& folder, const Save& save) {
  std::vector<Json> files;
  for (const Json& table : save.record["tables"].items())
    std::ranges::copy(table["files"].items(), std::back_inserter(files));
  if (save.record["tensors"]) files.push_back(save.record["tensors"]);
  for (const Json& entry : files) {
    const fs::path path = folder / file_named_by(entry);
    require_present(path);
    const int64_t bytes = File(path).size();
    require<CheckpointError>(bytes == entry["bytes"].as<int64_t>(), path.native(), " is damaged: it has ", bytes,
                             " bytes, not ", entry["bytes"].describe());
  }
}

uint64_t commit_save(const Folder& folder, uint64_t token, JsonObject record, const Save* parent,
                     FunctionRef<void()> commit_point) {
  record.set("parent", parent != nullptr ? std::optional(pointer_to(parent->file, parent->checksum)) : std::nullopt);
  const std::string text = record.text() + '\n';
  require(std::ssize(text) <= Json::kMaxBytes, "save: the note and options take more than ", Json::kMaxBytes, " bytes");
  const std::string name = checkpoint_file(token, "save.json");
  const Save save{name, Checksum::of(text), Json::parse(text, name)};
  try {
    check_files(folder.path(), save);
  } catch (const CheckpointError& error) {
    fail<CheckpointError>("save: all ranks must see the same folder, but for rank 0, ", error.what());
  }
  write_synced(folder.path() / name, text);
  const fs::path draft = folder.path() / checkpoint_file(token, "manifest.draft");
  write_synced(draft, JsonObject()
                              .set("format", kFormatName)
                              .set("version", kFormatVersion)
                              .set("latest", pointer_to(name, save.checksum))
                              .text() +
                          '\n');
  folder.sync();
  if (rename(draft.c_str(), (folder.path() / kManifest).c_str()) != 0) fail_on_disk("rename", draft);
  commit_point();
  folder.sync();
  return save.checksum;
}

void remove_other_saves(const Folder& folder, uint64_t token, const std::vector<Save>& parents) {
  std::set<std::optional<uint64_t>> kept{std::nullopt, token};
  for (const Save& parent : parents) kept.insert(token_in(parent.file));
  folder.remove_files([&](const std::string& file) { return !kept.contains(token_in(file)); });
}

void remove_save(const Folder& folder, uint64_t token) {
  folder.remove_files([&](const std::string& file) { return token_in(file) == token; });
}

}  // namespace plait::tables
