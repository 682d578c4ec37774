file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/loader.cpp$")
foreach(shared ../weight_format.cpp ../interface/kernel.cpp ../../core/check.cpp ../../core/dtype.cpp)
  list(APPEND sources ${CMAKE_CURRENT_SOURCE_DIR}/${shared})
endforeach()
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS kernels/*.cu)
list(APPEND sources ${kernels})
# The tests compile the same sources for the host.
set(PLAIT_CUDA_SOURCES ${sources} CACHE INTERNAL "")

set(PLAIT_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO, if there are a GPU and nvcc")
if(NOT "$ENV{PLAIT_CUDA}" STREQUAL "")
  set_property(CACHE PLAIT_CUDA PROPERTY VALUE $ENV{PLAIT_CUDA})
endif()
if(NOT PLAIT_CUDA OR NOT (PLAIT_LIBRARY OR PLAIT_PYTHON))
  return()
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
string(TOUPPER "${PLAIT_CUDA}" wanted)
if(wanted STREQUAL "AUTO")
  execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  if(NOT CMAKE_CUDA_COMPILER OR NOT status EQUAL 0)
    return()
  endif()
elseif(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "PLAIT_CUDA is on, but nvcc was not found. Put it on PATH, or set CUDA_HOME.")
endif()

set(PLAIT_CUDA_ARCHITECTURES "80;90" CACHE STRING "The GPUs to compile for. The driver compiles the last for later ones")
if(NOT "$ENV{PLAIT_CUDA_ARCHITECTURES}" STREQUAL "")
  set_property(CACHE PLAIT_CUDA_ARCHITECTURES PROPERTY VALUE "$ENV{PLAIT_CUDA_ARCHITECTURES}")
endif()
list(TRANSFORM PLAIT_CUDA_ARCHITECTURES APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(GET PLAIT_CUDA_ARCHITECTURES -1 latest)
list(APPEND CMAKE_CUDA_ARCHITECTURES ${latest}-virtual)
list(JOIN PLAIT_CUDA_ARCHITECTURES ", sm_" named)
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)
# A minimal toolkit lacks cuBLASLt. The package that PyTorch installs has it, but under its versioned name alone.
set(PLAIT_CUBLAS_PACKAGE "" CACHE PATH "A folder with cuBLASLt's include/ and lib/, for a toolkit without them")
find_path(PLAIT_CUBLASLT_INCLUDE cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${PLAIT_CUBLAS_PACKAGE}/include REQUIRED)
find_library(PLAIT_CUBLASLT NAMES cublasLt libcublasLt.so.${CUDAToolkit_VERSION_MAJOR} NAMES_PER_DIR
  HINTS ${PLAIT_CUBLASLT_INCLUDE}/../lib ${CUDAToolkit_LIBRARY_DIR} REQUIRED)

add_library(plait_cuda MODULE ${sources})
target_include_directories(plait_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(plait_cuda PRIVATE PLAIT_CUDA_TARGETS="sm_${named}")
target_compile_options(plait_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--threads=2;-Xfatbin=-compress-all;--extended-lambda;--expt-relaxed-constexpr;-lineinfo>"
  # Otherwise a call from a kernel to a host function is a warning, and is dropped.
  "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
target_include_directories(plait_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${PLAIT_CUBLASLT_INCLUDE})
target_link_libraries(plait_cuda PRIVATE CUDA::cudart_static ${PLAIT_CUBLASLT})
target_link_options(plait_cuda PRIVATE LINKER:--exclude-libs,ALL,--no-undefined)
set_target_properties(plait_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden UNITY_BUILD_BATCH_SIZE 8
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)
