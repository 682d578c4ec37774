// Saving and loading, as all ranks do them together.

#include <deque>
#include <set>

#include "plait/core/threads.h"
#include "plait/tables/checkpoint/chain.h"
#include "plait/tables/checkpoint/files.h"
#include "plait/tables/settings.h"
#include "plait/tables/table_impl.h"

namespace plait::tables {
namespace {

/// The tables of one checkpoint, with the locks of all their stores held.
class LockedTables {
 public:
  explicit LockedTables(std::vector<TableImpl*> tables) : tables(std::move(tables)) {
    require(!this->tables.empty(), "a checkpoint needs at least one table");
    std::set<Store*> stores;  // Locked in one fixed order, so that two threads cannot deadlock.
    for (const TableImpl* table : this->tables) {
      require(table->ranks.comm() == ranks().comm(), "the tables of a checkpoint must have the same communicator");
      stores.insert(table->store.get());
    }
    for (Store* store : stores) locks_.emplace_back(*store);
  }

  static LockedTables of(std::span<Table* const> tables) {
    std::vector<TableImpl*> impl;
    for (const Table* table : tables) impl.push_back(&TableImpl::of(*table));
    return LockedTables(impl);
  }

  const RankGroup& ranks() const { return tables[0]->ranks; }

  std::vector<std::string> names() const {
    std::vector<std::string> names;
    for (const TableImpl* table : tables) {
      const std::string& name = table->shard().options.name;
      require(std::ranges::find(names, name) == names.end(),
              "the tables of a checkpoint need different names, but two are named \"", name, '"');
      names.push_back(name);
    }
    return names;
  }

  const std::vector<TableImpl*> tables;

 private:
  std::deque<Store::Lock> locks_;
};

std::vector<std::string> names_in(const Save& save) {
  std::vector<std::string> names;
  for (const Json& table : save.record["tables"].items()) names.push_back(table["options"]["name"].as<std::string>());
  return names;
}

std::string quoted_list(std::vector<std::string> names) {
  for (std::string& name : names) name = concat('"', name, '"');
  return join(names);
}

Json entry_of(const Save& save, const std::string& name) {
  const std::vector<std::string> names = names_in(save);
  const auto found = std::ranges::find(names, name);
  require<CheckpointError>(found != names.end(), "the checkpoint has no table \"", name, "\"; it has ",
                           quoted_list(names));
  return save.record["tables"].items()[found - names.begin()];
}

JsonObject to_json(const Progress& progress) {
  return JsonObject()
      .set("steps", progress.steps)
      .set("updates", progress.updates)
      .set("lookups", progress.lookups)
      .set("latest_time", progress.latest_time)
      .set("has_gradient", progress.has_gradient);
}

Progress progress_from(const Json& json) {
  return {json["steps"].as<int64_t>(), json["updates"].as<int64_t>(), json["lookups"].as<int64_t>(),
          json["latest_time"].as<int64_t>(), json["has_gradient"].as<bool>()};
}

/// The saves that a new one builds on, the latest first: none, if it is to be full.
struct Parents {
  std::vector<Save> saves;
  /// Whether the folder is as the last save left it. It then has no leftovers, and `saves` holds only the latest.
  bool is_untouched = false;
};

Parents find_parents(const std::filesystem::path& folder, const LockedTables& locked, const Extras& extras,
                     bool incremental, FolderWatch& watch) {
  const bool is_untouched = incremental && watch.is_untouched(folder);
  if (!is_untouched) watch = {};
  if (!has_manifest(folder)) return {};
  try {
    read_manifest(folder);
  } catch (const CheckpointError& error) {
    fail<CheckpointError>("save: ", error.what(), ". Saving would replace it; remove it, or use another folder");
  }
  std::vector<Save> chain;
  try {
    chain = is_untouched ? std::vector{read_record(folder, read_manifest(folder)["latest"])} : read_chain(folder);
  } catch (const CheckpointError&) {
    if (incremental) throw;
    return {};  // A full save mends a damaged checkpoint.
  }
  const std::vector<std::string> names = locked.names();
  for (const std::string& name : names_in(chain[0])) {
    require<CheckpointError>(std::ranges::find(names, name) != names.end(), "save: ", folder.native(),
                             " holds table \"", name,
                             "\", which would be lost. Save them together, or use another folder");
  }
  const bool had_extras = chain[0].record["tensors"] || !chain[0].record["note"].as<std::string>().empty();
  require<CheckpointError>(
      !had_extras || !extras.note.empty() || !extras.tensors.empty(), "save: ", folder.native(),
      " also holds a model's weights or other extras, which would be lost. Save them too, or use another folder");
  if (!incremental) return {};
  for (const TableImpl* table : locked.tables) {
    require<CheckpointError>(table->last_save == chain[0].checksum,
                             "save: an increment must follow its table's last save or whole load, but the latest in ",
                             folder.native(), " is another. Save in full");
  }
  if (is_untouched) {
    watch.check_some_saves(folder, chain[0]);
  } else {
    for (const Save& save : chain) check_files(folder, save);
  }
  return {std::move(chain), is_untouched};
}

/// The chain up to the save to load.
std::vector<Save> choose_saves(const std::filesystem::path& folder, std::optional<int64_t> step) {
  std::vector<Save> chain = read_chain(folder);
  std::vector<int64_t> steps;
  for (const Save& save : chain) steps.insert(steps.begin(), save.record["step"].as<int64_t>());
  const auto chosen = std::find(steps.rbegin(), steps.rend(), step.value_or(steps.back()));
  require<CheckpointError>(chosen != steps.rend(), folder.native(), " has no save at step ", step.value_or(0),
                           "; it has steps ", join(steps));
  chain.erase(chain.begin(), chain.begin() + (chosen - steps.rbegin()));
  for (const Save& save : chain) check_files(folder, save);
  return chain;
}

void hold_for_reading(const std::filesystem::path& path, std::optional<Folder>& folder) {
  std::error_code error;
  require<CheckpointError>(is_directory(path, error), "there is no checkpoint at ", path.native());
  folder.emplace(path, Folder::Use::reading).lock();
}

Extras extras_of(const std::filesystem::path& folder, const Save& save) {
  const Json tensors = save.record["tensors"];
  return {save.record["note"].as<std::string>(), tensors ? read_dense(folder, tensors) : decltype(Extras::tensors)()};
}

/// Loads into new shards, which replace the tables' contents only when every rank has loaded everything.
void restore(const std::filesystem::path& path, const LockedTables& locked, std::optional<int64_t> step, bool rows_only,
             FunctionRef<Options(const TableImpl&, const Save&)> choose_options, FunctionRef<void(const Save&)> also) {
  const RankGroup& ranks = locked.ranks();
  std::optional<Folder> folder;
  std::vector<Save> chain;
  std::vector<std::unique_ptr<Shard>> shards;
  std::string description = rows_only ? "load of only the rows" : "load";
  const auto read = [&] {
    hold_for_reading(path, folder);
    chain = choose_saves(path, step);
    description += concat(" of save ", chain[0].file);
    for (TableImpl* table : locked.tables) {
      const Options& options = shards.emplace_back(table->make_shard(choose_options(*table, chain[0])))->options;
      description += concat(" \"", options.name, options.sharding == Sharding::rows ? "\"" : "\" (replicated)",
                            " on a ", device_kind(table->where().device));
    }
    also(chain[0]);
    for (size_t i = 0; i < shards.size(); ++i) {
      Shard& shard = *shards[i];
      const bool is_row_sharded = shard.options.sharding == Sharding::rows;
      ShardReader reader(shard, *locked.tables[i]->store,
                         is_row_sharded ? Ownership{ranks.rank(), ranks.size()} : Ownership{}, rows_only);
      for (const Save& save : chain) reader.read_save(path, entry_of(save, shard.options.name), &save == chain.data());
      shard.progress = progress_from(entry_of(chain[0], shard.options.name)["progress"]);
      if (rows_only) {
        shard.progress.updates = 0;
        shard.progress.has_gradient = false;
      } else {
        shard.rows.mark_saved();
      }
    }
  };
  ranks.agree([&] { return description; }, [&](CallReport&) { with_threads(1, read); });
  folder.reset();

  std::vector<int64_t> own_rows;
  own_rows.reserve(shards.size());
  for (const auto& shard : shards) own_rows.push_back(shard->rows.size());
  const std::vector<int64_t> rows = ranks.gather(own_rows);
  for (size_t i = 0; i < shards.size(); ++i) {
    int64_t total = 0;
    for (size_t place = i; place < rows.size(); place += shards.size()) total += rows[place];
    locked.tables[i]->adopt(std::move(shards[i]), total);
    // An increment would mix the state that was left out with the state that replaced it.
    locked.tables[i]->last_save = rows_only ? std::nullopt : std::optional(chain[0].checksum);
  }
}

}  // namespace

void save(const std::filesystem::path& path, std::span<Table* const> tables, const Extras& extras, bool incremental) {
  const LockedTables locked = LockedTables::of(tables);
  const RankGroup& ranks = locked.ranks();
  const bool is_root = ranks.rank() == 0;
  std::string call = concat(incremental ? "an incremental save of " : "save of ", quoted_list(locked.names()));
  const auto together = [&](FunctionRef<void(CallReport&)> attempt) {
    return ranks.agree([&] { return call; }, attempt);
  };

  std::optional<Folder> folder;
  FolderWatch watch = locked.tables[0]->folder_watch;
  Parents parents;
  const CallReport start = together([&](CallReport& report) {
    folder.emplace(path, Folder::Use::writing);
    if (!is_root) return;
    folder->lock();
    parents = find_parents(path, locked, extras, incremental, watch);
    report.rows = std::ssize(parents.saves);
    report.signal = unpredictable_bits();
  });
  const uint64_t token = start.signal;

  bool committed = false;
  uint64_t checksum = 0;
  try {
    std::vector<std::string> own_files;
    std::optional<JsonObject> dense_file;
    together([&](CallReport&) {
      for (const TableImpl* table : locked.tables) {
        const std::string name =
            checkpoint_file(token, concat("table-", own_files.size(), "-rank-", ranks.rank(), ".safetensors"));
        table->flush_device();
        own_files.push_back(
            write_shard(path / name, table->shard(), {ranks.rank(), ranks.size()}, start.rows > 0).text());
      }
      if (is_root && !extras.tensors.empty())
        dense_file = write_dense(path / checkpoint_file(token, "tensors.safetensors"), extras.tensors);
    });

    std::vector<JsonObject> entries;
    int64_t step = 0;
    for (const TableImpl* table : locked.tables) {
      std::vector<JsonObject::Raw> files;
      for (std::string& file : ranks.gather_text(own_files[entries.size()])) files.push_back({std::move(file)});
      const Shard& shard = table->shard();
      entries.push_back(JsonObject()
                            .set("options", to_json(shard.options))
                            .set("progress", to_json(shard.progress))
                            .set("files", files));
      step = std::max(step, shard.progress.steps);
    }
    checksum =
        together([&](CallReport& report) {
          if (!is_root) return;
          const JsonObject record =
              JsonObject().set("step", step).set("tables", entries).set("tensors", dense_file).set("note", extras.note);
          const Save* parent = parents.saves.empty() ? nullptr : parents.saves.data();
          report.signal = commit_save(folder.value(), token, record, parent, [&] { committed = true; });
          if (!parents.is_untouched) remove_other_saves(folder.value(), token, parents.saves);
          watch.start(path);
          folder.reset();
        }).signal;
  } catch (...) {
    if (is_root && !committed) remove_save(folder.value(), token);
    throw;
  }
  for (TableImpl* table : locked.tables) {
    table->shard().rows.mark_saved();
    table->last_save = checksum;
    table->folder_watch = watch;
  }
}

Extras load(const std::filesystem::path& folder, std::span<Table* const> tables, std::optional<int64_t> step,
            const std::function<void(const Extras&)>& check, bool rows_only) {
  const LockedTables locked = LockedTables::of(tables);
  locked.names();
  const auto choose_options = [&](const TableImpl& table, const Save& save) {
    const Options& present = table.shard().options;
    Options saved = options_from(entry_of(save, present.name)["options"]);
    if (rows_only) saved.optimizer = present.optimizer;
    require<CheckpointError>(describe_layout(saved) == describe_layout(present), "load: table \"", present.name,
                             "\" has ", describe_layout(present), ", but the checkpoint's has ",
                             describe_layout(saved));
    saved.sharding = present.sharding;
    return saved;
  };
  Extras extras;
  restore(folder, locked, step, rows_only, choose_options, [&](const Save& save) {
    extras = extras_of(folder, save);
    if (check) check(extras);
  });
  return extras;
}

Extras load_extras(const std::filesystem::path& folder, std::optional<int64_t> step) {
  std::optional<Folder> held;
  hold_for_reading(folder, held);
  return extras_of(folder, choose_saves(folder, step)[0]);
}

Table Table::load(const std::filesystem::path& folder, const Placement& placement, const LoadOptions& options) {
  auto impl = std::make_unique<TableImpl>(placement);
  const auto choose_options = [&](const TableImpl&, const Save& save) {
    const std::vector<std::string> names = names_in(save);
    require(options.name || names.size() == 1,
            "load: give the name of one of the checkpoint's tables: ", quoted_list(names));
    Options saved = options_from(entry_of(save, options.name ? *options.name : names[0])["options"]);
    saved.sharding = options.sharding.value_or(saved.sharding);
    if (options.rows_only) saved.optimizer = SGD{.lr = std::visit([](const auto& x) { return x.lr; }, saved.optimizer)};
    return saved;
  };
  restore(folder, LockedTables({impl.get()}), options.step, options.rows_only, choose_options, [](const Save&) {});
  impl->connect_devices();
  return Table(std::move(impl));
}

}  // namespace plait::tables
