#pragma once

// A checkpoint's manifest and records. docs/table-format.md defines them.

#include <filesystem>
#include <vector>

#include "plait/core/folder.h"
#include "plait/core/json.h"

namespace plait::tables {

constexpr int64_t kFormatVersion = 1;

/// The record of one save.
struct Save {
  std::string file;
  uint64_t checksum;
  Json record;
};

std::string to_hex(uint64_t bits);
uint64_t hex_from(const Json& json);
/// The checked name of the file that `json` refers to, in the same folder.
std::string file_named_by(const Json& json);

/// The name of one file of the save `token`. Only Plait makes such names, and no two saves share one.
std::string checkpoint_file(uint64_t token, std::string_view part);

bool has_manifest(const std::filesystem::path& folder);
/// Throws unless the manifest is Plait's, and of a version that this release reads.
Json read_manifest(const std::filesystem::path& folder);
Save read_record(const std::filesystem::path& folder, const Json& pointer);
/// The latest save, then its parent and so on, to a full one.
std::vector<Save> read_chain(const std::filesystem::path& folder);
/// Throws if a file of the save is missing or of the wrong size.
void check_files(const std::filesystem::path& folder, const Save& save);

/// Writes the record of a save whose files are complete, and makes that save the latest. `commit_point` is called as
/// soon as the save is the latest. `parent` is null for a full save. Returns the record's checksum.
uint64_t commit_save(const Folder& folder, uint64_t token, JsonObject record, const Save* parent,
                     FunctionRef<void()> commit_point);
void remove_save(const Folder& folder, uint64_t token);
/// Removes the files of all saves but `token` and its `parents`.
void remove_other_saves(const Folder& folder, uint64_t token, const std::vector<Save>& parents);

}  // namespace plait::tables
