// Random reads of 512-byte rows from Plait's disk tier and from RocksDB, in turns and on the same threads.
//
//   beside_rocksdb FOLDER ROWS THREADS REPEATS
//
// Prints a line for each timing: "warm" or "cold", the side, and rows a second, with tabs between.

#include <fcntl.h>
#include <plait/tables/tables.h>
#include <rocksdb/cache.h>
#include <rocksdb/db.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <iostream>
#include <random>

namespace {

namespace fs = std::filesystem;
namespace tables = plait::tables;
using plait::DType;
using plait::TensorView;

constexpr int64_t kDim = 128;
constexpr int64_t kRowBytes = kDim * sizeof(float);
constexpr int64_t kBatch = 8192;
/// Each side's own cache: two batches, so nearly every read goes to the files.
constexpr int64_t kCacheBytes = 2 * kBatch * kRowBytes;

using Ids = std::span<int64_t>;

void check(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

void check(const rocksdb::Status& status) { check(status.ok(), status.ToString()); }

void look_up(tables::Table& table, Ids ids, float* out, bool train, int threads) {
  const int64_t count = std::ssize(ids);
  table.lookup({.bags = {TensorView::contiguous(ids.data(), DType::int64, {count})},
                .out = TensorView::contiguous(out, DType::f32, {count, kDim}),
                .train = train},
               {threads});
}

rocksdb::Slice key_of(const int64_t& id) { return {reinterpret_cast<const char*>(&id), sizeof id}; }

/// Tuned for point reads: no compression or checksums, a filter, small blocks with a hash index, and one sorted run.
std::unique_ptr<rocksdb::DB> open_rocksdb(const fs::path& folder, bool mapped) {
  rocksdb::BlockBasedTableOptions blocks;
  blocks.block_cache = rocksdb::NewLRUCache(kCacheBytes);
  blocks.no_block_cache = mapped;
  blocks.block_size = 2048;
  blocks.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  blocks.data_block_index_type = rocksdb::BlockBasedTableOptions::kDataBlockBinaryAndHash;
  rocksdb::Options options;
  options.create_if_missing = true;
  options.compression = rocksdb::kNoCompression;
  options.optimize_filters_for_hits = true;
  options.allow_mmap_reads = mapped;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(blocks));
  rocksdb::DB* db = nullptr;
  check(rocksdb::DB::Open(options, folder, &db));
  return std::unique_ptr<rocksdb::DB>(db);
}

void multi_get(rocksdb::DB& db, Ids ids, float* out, int threads) {
  constexpr size_t kKeys = 256;
  rocksdb::ReadOptions options;
  options.verify_checksums = false;
  options.fill_cache = false;
  options.async_io = true;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (size_t first = 0; first < ids.size(); first += kKeys) {
    std::array<rocksdb::Slice, kKeys> keys;
    std::array<rocksdb::PinnableSlice, kKeys> values;
    std::array<rocksdb::Status, kKeys> statuses;
    for (size_t i = 0; i < kKeys; ++i) keys[i] = key_of(ids[first + i]);
    db.MultiGet(options, db.DefaultColumnFamily(), kKeys, keys.data(), values.data(), statuses.data());
    for (size_t i = 0; i < kKeys; ++i) std::memcpy(out + (first + i) * kDim, values[i].data(), values[i].size());
  }
}

void drop_from_page_cache(const fs::path& folder) {
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const int file = open(entry.path().c_str(), O_RDONLY);
    fdatasync(file);
    posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    close(file);
  }
}

void race(const fs::path& folder, int64_t rows, int threads, int repeats) {
  std::mt19937_64 random(0);
  std::vector<int64_t> all(rows / kBatch * kBatch);
  std::ranges::generate(all, random);
  tables::Table table({.dim = kDim, .optimizer = tables::SGD{}}, {tables::Storage({kCacheBytes, folder / "plait"})});
  std::array dbs{open_rocksdb(folder / "read", false), open_rocksdb(folder / "mapped", true)};
  std::vector<float> ours(kBatch * kDim);
  std::vector<float> theirs(kBatch * kDim);
  rocksdb::WriteOptions unlogged;
  unlogged.disableWAL = true;
  for (size_t first = 0; first < all.size(); first += kBatch) {
    look_up(table, Ids(all).subspan(first, kBatch), ours.data(), /*train=*/true, threads);
    for (int64_t i = 0; i < kBatch; ++i) {
      for (auto& db : dbs)
        check(db->Put(unlogged, key_of(all[first + i]), {reinterpret_cast<char*>(&ours[i * kDim]), kRowBytes}));
    }
  }
  for (auto& db : dbs) check(db->CompactRange({}, nullptr, nullptr));
  sync();

  std::vector<int64_t> ids(kBatch);
  const auto time = [&](const char* state, const char* side, const auto& read) {
    const auto start = std::chrono::steady_clock::now();
    read();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (state != nullptr) std::cout << state << '\t' << side << '\t' << kBatch / elapsed.count() << '\n';
  };
  const auto take_turns = [&](const char* state) {
    std::ranges::generate(ids, [&] { return all[random() % all.size()]; });
    time(state, "Plait", [&] { look_up(table, ids, ours.data(), /*train=*/false, threads); });
    for (auto& db : dbs) {
      time(state, db == dbs[0] ? "RocksDB" : "RocksDB, files mapped",
           [&] { multi_get(*db, ids, theirs.data(), threads); });
      check(ours == theirs, "RocksDB and Plait disagree");
    }
  };
  for (size_t warmed = 0; warmed < all.size(); warmed += 2 * kBatch) take_turns(nullptr);
  for (int turn = 0; turn < 4 * repeats; ++turn) take_turns("warm");
  for (int turn = 0; turn < repeats; ++turn) {
    dbs[1].reset();  // Mapped pages cannot be dropped.
    dbs[1] = open_rocksdb(folder / "mapped", true);
    drop_from_page_cache(folder);
    take_turns("cold");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  check(argc == 5, "usage: beside_rocksdb FOLDER ROWS THREADS REPEATS");
  race(argv[1], std::stoll(argv[2]), std::stoi(argv[3]), std::stoi(argv[4]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
