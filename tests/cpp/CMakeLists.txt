set(PLAIT_GOOGLETEST_SOURCE "" CACHE PATH "GoogleTest's sources, to build where its library is not installed")
if(PLAIT_GOOGLETEST_SOURCE)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${PLAIT_GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
else()
  find_package(GTest REQUIRED)
endif()

set(protocol_tests comm/communicator_test.cpp comm/random_calls_test.cpp comm/ranks.cpp support/allocations.cpp)
# Counts allocations, without replacing the allocator that a sanitizer brings.
set(count_allocations LINKER:--wrap=_Znwm,--wrap=posix_memalign)

add_executable(plait_tests
  ${protocol_tests}
  attention_test.cpp
  backend_test.cpp
  checkpoint_test.cpp
  comm/exchange_test.cpp
  comm/schedule_test.cpp
  core_test.cpp
  generator_test.cpp
  gguf_test.cpp
  kv_cache_test.cpp
  matmul_test.cpp
  mixture_kernels_test.cpp
  ops_test.cpp
  quantized_matmul_test.cpp
  recurrent_test.cpp
  reduce_test.cpp
  row_kernels_test.cpp
  search_test.cpp
  select_tokens_test.cpp
  speculation_test.cpp
  support/kernel_test.cpp
  support/mirror.cpp
  support/tiny_model.cpp
  tables_test.cpp
  token_matcher_test.cpp
  comm/gpu_test.cpp)
plait_link_objects(plait_tests)
target_link_libraries(plait_tests PRIVATE GTest::gtest_main)
target_compile_options(plait_tests PRIVATE -O1)
set_target_properties(plait_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 5)
target_link_options(plait_tests PRIVATE ${count_allocations})

set(lower_floors core/buffer.cpp core/check.cpp core/dtype.cpp core/process.cpp core/system.cpp
  backend/cpu/kernels/reduce.cpp backend/interface/kernel.cpp)
list(TRANSFORM lower_floors PREPEND ${PROJECT_SOURCE_DIR}/src/plait/)
add_executable(protocol_tests EXCLUDE_FROM_ALL ${protocol_tests} ${lower_floors} comm/generic_backend.cpp)
set_target_properties(protocol_tests PROPERTIES UNITY_BUILD OFF)
target_include_directories(protocol_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(protocol_tests PRIVATE PLAIT_ISA=generic PLAIT_BASE_ISA=generic PLAIT_ISA_NAME="generic")
target_link_libraries(protocol_tests PRIVATE plait_comm GTest::gtest_main ${CMAKE_DL_LIBS})
target_link_options(protocol_tests PRIVATE ${count_allocations})

# A CPU that lacks dot instructions also runs the kernels that need them, with those emulated.
get_property(best GLOBAL PROPERTY PLAIT_BEST_PATH_HERE)
if(TARGET plait_${best} AND best MATCHES "^(avx2|avx512|avx512_vnni)$" AND NOT CMAKE_BUILD_TYPE STREQUAL "Sanitize")
  get_target_property(flags plait_${best} COMPILE_OPTIONS)
  plait_add_cpu_path(emulated_dots ${flags} -include ${CMAKE_CURRENT_SOURCE_DIR}/support/emulated_dots.h)
  target_link_libraries(plait_tests PRIVATE plait_emulated_dots)
  target_compile_definitions(plait_tests PRIVATE PLAIT_HAS_EMULATED_DOTS)
endif()

add_test(NAME plait_tests COMMAND plait_tests --gtest_brief=1)

# The sanitizers cannot follow its fibers, and under emulation it would take hours.
if(NOT CMAKE_BUILD_TYPE STREQUAL "Sanitize" AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(stand_in)
  add_test(NAME cuda_kernels_on_the_host COMMAND plait_tests --gtest_brief=1 --gtest_filter=*/cuda)
  set_tests_properties(cuda_kernels_on_the_host PROPERTIES
    ENVIRONMENT PLAIT_CUDA_MODULE=$<TARGET_FILE:plait_stand_in> FAIL_REGULAR_EXPRESSION " 0 tests")
endif()

# For the Python tests to run.
if(PLAIT_PYTHON AND PLAIT_LIBRARY)
  foreach(name collectives operators tables translate)
    add_executable(${name} ${PROJECT_SOURCE_DIR}/examples/${name}.cpp)
    target_link_libraries(${name} PRIVATE plait)
  endforeach()
  add_executable(mtp_logits mtp_logits.cpp)
  plait_link_objects(mtp_logits)
endif()
