find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOSTRIP
  arguments.cpp backend.cpp checkpoint.cpp comm.cpp core.cpp elements.cpp forced_text_tokenizer.cpp generate.cpp
  grammars.cpp module.cpp ops.cpp parallel.cpp predictions.cpp ranking.cpp tables.cpp tokenizers.cpp transport.cpp)
# Names from several strands would clash in one batch.
set_source_files_properties(tables.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
plait_link_objects(_native)
target_compile_definitions(_native PRIVATE
  PLAIT_VERSION="${PROJECT_VERSION}" PLAIT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_link_options(_native PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
# With a run path to a system folder, PyTorch's OpenMP runtime could end up loaded beside another.
set_target_properties(_native PROPERTIES SKIP_BUILD_RPATH ON)
install(TARGETS _native LIBRARY DESTINATION plait COMPONENT python)
plait_install_modules_beside(_native DESTINATION plait COMPONENT python)
