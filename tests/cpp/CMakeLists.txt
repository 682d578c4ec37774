if(CMAKE_CROSSCOMPILING)
  add_subdirectory(/usr/src/googletest/googletest googletest EXCLUDE_FROM_ALL SYSTEM)
else()
  find_package(GTest REQUIRED)
endif()

add_executable(plait_tests
  attention_test.cpp
  checkpoint_test.cpp
  core_test.cpp
  generator_test.cpp
  kv_cache_test.cpp
  matmul_test.cpp
  ops_test.cpp
  rows_test.cpp
  search_test.cpp
  select_test.cpp
  support/allocations.cpp
  support/kernel_test.cpp
  support/tiny_model.cpp)
plait_link_objects(plait_tests)
target_link_libraries(plait_tests PRIVATE GTest::gtest_main)
target_compile_options(plait_tests PRIVATE -O1)
# Counts allocations, without replacing the allocator that a sanitizer brings.
target_link_options(plait_tests PRIVATE LINKER:--wrap=_Znwm,--wrap=posix_memalign)

if(PLAIT_AVX512_FLAGS)
  plait_add_cpu_path(emulated_dots ${PLAIT_AVX512_FLAGS} -include ${CMAKE_CURRENT_SOURCE_DIR}/support/emulated_dots.h)
  target_link_libraries(plait_tests PRIVATE plait_emulated_dots)
endif()

add_test(NAME plait_tests COMMAND plait_tests --gtest_brief=1)

# For the Python tests to run.
if(PLAIT_PYTHON AND PLAIT_LIBRARY)
  foreach(name operators translate)
    add_executable(${name} ${PROJECT_SOURCE_DIR}/examples/${name}.cpp)
    target_link_libraries(${name} PRIVATE plait)
  endforeach()
endif()
