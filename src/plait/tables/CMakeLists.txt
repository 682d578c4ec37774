add_library(plait_tables OBJECT
  bags.cpp
  export.cpp
  formulas.cpp
  gradient_norm.cpp
  gradients.cpp
  settings.cpp
  table.cpp
  table_impl.cpp
  checkpoint/chain.cpp
  checkpoint/checkpoint.cpp
  checkpoint/folder_watch.cpp
  checkpoint/reading.cpp
  checkpoint/writing.cpp
  index/distinct_keys.cpp
  index/index.cpp
  sharding/eviction.cpp
  sharding/rank_group.cpp
  sharding/router.cpp
  sharding/shard.cpp
  tiers/disk_tier.cpp
  tiers/memory_tier.cpp
  tiers/store.cpp
  tiers/tiered_rows.cpp
  tiers/tiered_rows_saving.cpp
  tiers/tiered_rows_transfer.cpp)
target_include_directories(plait_tables PRIVATE ${PROJECT_SOURCE_DIR}/src)
