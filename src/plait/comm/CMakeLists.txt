add_library(plait_comm OBJECT
  communicator.cpp
  communicator_control.cpp
  group.cpp
  resources.cpp
  watchdog.cpp
  algorithms/algorithms.cpp
  algorithms/halving_doubling.cpp
  algorithms/mesh.cpp
  algorithms/nhr.cpp
  algorithms/one_shot.cpp
  algorithms/pairwise.cpp
  algorithms/planner.cpp
  algorithms/ring.cpp
  algorithms/tree.cpp
  algorithms/two_level.cpp
  bootstrap/cpu_binding.cpp
  bootstrap/host_meeting.cpp
  bootstrap/join_attempt.cpp
  bootstrap/launch.cpp
  bootstrap/rendezvous.cpp
  bootstrap/world.cpp
  collective/algorithm_selector.cpp
  collective/call_layout.cpp
  collective/channels.cpp
  collective/collectives.cpp
  collective/executor.cpp
  collective/fused_all_reduce.cpp
  collective/kernel_copy.cpp
  collective/one_exchange.cpp
  collective/rounds.cpp
  collective/sequencer.cpp
  collective/traits.cpp
  gpu/gpu_calls.cpp
  gpu/gpu_link.cpp
  gpu/transfers.cpp
  p2p/matcher.cpp
  p2p/p2p_engine.cpp
  p2p/pipe.cpp
  shm/heap.cpp
  shm/process_memory.cpp
  shm/socket.cpp)
target_include_directories(plait_comm PRIVATE ${PROJECT_SOURCE_DIR}/src)

if(PLAIT_LIBRARY OR PLAIT_PYTHON)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(MPI_FOUND)
  add_library(plait_mpi MODULE transports/mpi.cpp)
  target_include_directories(plait_mpi PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(plait_mpi PRIVATE MPI::MPI_CXX Threads::Threads)
  set_target_properties(plait_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)
endif()
