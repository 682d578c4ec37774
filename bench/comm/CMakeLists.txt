set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
add_executable(beside_mpi EXCLUDE_FROM_ALL beside_mpi.cpp)
target_link_libraries(beside_mpi PRIVATE plait MPI::MPI_CXX)
