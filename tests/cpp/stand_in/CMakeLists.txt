# The CUDA back end's own sources, compiled for the host. Headers in this folder take the place of NVIDIA's and of
# hardware.h. It proves indexing, arithmetic and the order of calls, but not speed or freedom from races.
file(GLOB host_parts CONFIGURE_DEPENDS *.cpp)
add_library(plait_stand_in MODULE ${PLAIT_CUDA_SOURCES} ${host_parts})
set_source_files_properties(${PLAIT_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
target_include_directories(plait_stand_in PRIVATE . ${PROJECT_SOURCE_DIR}/src)
# The fortified longjmp refuses to go to another stack.
target_compile_options(plait_stand_in PRIVATE -O1 -fno-strict-aliasing -U_FORTIFY_SOURCE -D_GLIBCXX_ASSERTIONS)
target_link_options(plait_stand_in PRIVATE LINKER:--no-undefined)
set_target_properties(plait_stand_in PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
