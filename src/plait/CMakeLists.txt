# A new family, kind of block or type of file needs no line here.
file(GLOB_RECURSE readers CONFIGURE_DEPENDS generate/checkpoint/*.cpp)
file(GLOB networks CONFIGURE_DEPENDS generate/layers/*.cpp generate/models/*.cpp)
add_library(plait_portable OBJECT
  core/buffer.cpp
  core/check.cpp
  core/checksum.cpp
  core/dtype.cpp
  core/file.cpp
  core/folder.cpp
  core/json.cpp
  core/output_file.cpp
  core/process.cpp
  core/region.cpp
  core/safetensors.cpp
  core/safetensors_writer.cpp
  core/system.cpp
  core/thread_probe.cpp
  core/threads.cpp
  backend/backend.cpp
  backend/weight_format.cpp
  backend/cpu/dispatch.cpp
  backend/cuda/loader.cpp
  backend/interface/kernel.cpp
  ops/attention.cpp
  ops/checker.cpp
  ops/ffn.cpp
  ops/grouped.cpp
  ops/hstu.cpp
  ops/jagged.cpp
  ops/matmul.cpp
  ops/quantize.cpp
  ops/rope.cpp
  ops/routing.cpp
  parallel/buffer_pool.cpp
  parallel/combiner.cpp
  parallel/dispatcher.cpp
  parallel/exchange.cpp
  parallel/exchange_windows.cpp
  parallel/gpu_exchange.cpp
  parallel/matmul.cpp
  parallel/route.cpp
  generate/generator.cpp
  generate/cache/kv_cache.cpp
  generate/cache/page_pool.cpp
  generate/cache/prefix_index.cpp
  generate/cache/state_layout.cpp
  generate/distributed/tensor_parallel_group.cpp
  generate/engine/engine.cpp
  generate/engine/follower.cpp
  generate/engine/job.cpp
  generate/engine/logit_reader.cpp
  generate/engine/model.cpp
  generate/engine/model_adapters.cpp
  generate/engine/model_state.cpp
  generate/engine/probe.cpp
  generate/engine/request_channel.cpp
  generate/engine/runner.cpp
  generate/engine/scheduler.cpp
  generate/engine/scheduler_admission.cpp
  generate/engine/scheduler_failures.cpp
  generate/engine/speculation/draft_model.cpp
  generate/engine/speculation/drafter.cpp
  generate/engine/speculation/guess_plan.cpp
  generate/engine/speculation/load_drafter.cpp
  generate/engine/speculation/mtp_head.cpp
  generate/engine/speculation/prompt_lookup.cpp
  generate/engine/speculation/speculator.cpp
  generate/engine/speculation/step_costs.cpp
  generate/engine/step_broadcast.cpp
  generate/engine/step_masks.cpp
  generate/engine/step_uploader.cpp
  generate/engine/step_writer.cpp
  generate/engine/tuner.cpp
  generate/engine/validate_request.cpp
  generate/engine/working_memory.cpp
  generate/search/beam_search.cpp
  generate/search/biases.cpp
  generate/search/constraint.cpp
  generate/search/defaults.cpp
  generate/search/option_checks.cpp
  generate/search/option_names.cpp
  generate/search/option_use.cpp
  generate/search/score_editor.cpp
  generate/search/search.cpp
  generate/search/settings.cpp
  generate/search/stop_strings.cpp
  generate/tuning/tuning.cpp
  ${networks}
  ${readers})
target_include_directories(plait_portable PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(plait_portable SYSTEM PRIVATE ${PLAIT_JSON_INCLUDE})
set_source_files_properties(generate/tuning/tuning.cpp PROPERTIES COMPILE_DEFINITIONS PLAIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(plait_portable PRIVATE OpenMP::OpenMP_CXX)

add_subdirectory(backend/cuda)
add_subdirectory(comm)
add_subdirectory(tables)
include(backend/cpu/paths.cmake)
set(PLAIT_OBJECTS plait_portable plait_comm plait_tables ${PLAIT_CPU_PATHS} PARENT_SCOPE)

# Links all of Plait into a target. The order matters: of the copies of an inline standard function the linker keeps
# the first, which is then one that the oldest CPU to call it can run.
function(plait_link_objects target)
  target_link_libraries(${target} PRIVATE ${PLAIT_OBJECTS} OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
endfunction()

# A library looks for the modules that it loads at run time in its own folder. Further arguments go to install().
function(plait_install_modules_beside library)
  foreach(module plait_cuda plait_mpi)
    if(TARGET ${module})
      add_dependencies(${library} ${module})
      install(TARGETS ${module} LIBRARY ${ARGN})
    endif()
  endforeach()
endfunction()
