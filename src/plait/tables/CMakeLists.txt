add_library(plait_tables OBJECT
  bags.cpp
  batch.cpp
  checkpoint/chain.cpp
  checkpoint/checkpoint.cpp
  checkpoint/reading.cpp
  checkpoint/writing.cpp
  disk_tier.cpp
  eviction.cpp
  export.cpp
  formulas.cpp
  gradients.cpp
  index.cpp
  memory_tier.cpp
  parts.cpp
  ranks.cpp
  router.cpp
  rows.cpp
  settings.cpp
  shard.cpp
  store.cpp
  table.cpp
  traffic.cpp)
target_include_directories(plait_tables PRIVATE ${PROJECT_SOURCE_DIR}/src)
