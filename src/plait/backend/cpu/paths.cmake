# Compiles the kernels for one instruction set, as the object library plait_NAME. Further arguments are its flags.
function(plait_add_cpu_path name)
  set(kernels
    attention_backward cached_attention combine elementwise kv_pages limits matmul packing products quantise rope routing
    row rows select sinkhorn strided_attention table tile tokens)
  list(TRANSFORM kernels REPLACE ".+" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels/\\0.cpp")
  add_library(plait_${name} OBJECT ${kernels})
  target_include_directories(plait_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(plait_${name} PRIVATE PLAIT_ISA=${name} PLAIT_ISA_NAME="${name}")
  target_compile_options(plait_${name} PRIVATE ${ARGN})
  # What the compiler inlines into a kernel must not depend on its neighbours.
  set_target_properties(plait_${name} PROPERTIES UNITY_BUILD OFF)
endfunction()

plait_add_cpu_path(generic)
set(PLAIT_CPU_PATHS plait_generic)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # GCC would pair up scalars in vectors, and then stall on reading them back.
  set(avx2_flags -mavx2 -mfma -mf16c -fno-tree-slp-vectorize)
  set(PLAIT_AVX512_FLAGS ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  plait_add_cpu_path(avx2 ${avx2_flags})
  plait_add_cpu_path(avx512 ${PLAIT_AVX512_FLAGS})
  plait_add_cpu_path(avx512_bf16 ${PLAIT_AVX512_FLAGS} -mavx512bf16 -mavx512vnni)
  list(APPEND PLAIT_CPU_PATHS plait_avx2 plait_avx512 plait_avx512_bf16)
endif()
