cmake_minimum_required(VERSION 3.25)
project(plait_examples LANGUAGES CXX)

find_package(plait REQUIRED)

foreach(name collectives generate operators tables translate)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE plait::plait)
endforeach()
